"""The scan of machine code finds register races and serialised products, and nothing else."""

import pytest

from bench.audit import cubin, sass

FROM_REGISTERS = "HGMMA.64x32x16.F32.BF16 R24, R88, gdesc[UR4], R24"
FROM_SHARED = "HGMMA.64x32x16.F32.BF16 R24, gdesc[UR4], R24"
COPY = "LDGSTS.E.BYPASS.128 [R21], desc[UR14][R16.64], P2"


def wait(groups):
    return f"WARPGROUP.DEPBAR.LE gsb0, {groups:#x}"


def scan(*lines):
    """Instruction n has the address 16 n."""
    numbered = (f"  /*{16 * n:04x}*/  {line} ;  /* 0x0fe2 */" for n, line in enumerate(lines))
    return sass.scan("\n".join(numbered))


def test_a_write_early_in_the_next_iteration_is_a_race():
    """The pattern of a router kernel that split x into two bf16 terms, as ptxas 12 compiled it."""

    def loop(groups_left):
        return scan(
            "F2FP.BF16.F32.PACK_AB R90, R9, R8",
            "WARPGROUP.ARRIVE",
            FROM_REGISTERS,
            f"{FROM_SHARED}, gsb0",
            wait(groups_left),
            COPY,
            "@!P5 BRA 0x0",
            wait(0),
            "EXIT",
        )

    assert loop(1) == sass.Products(races=(0,), carried=True, pipelined=True)
    assert loop(0) == sass.Products(pipelined=True)


@pytest.mark.parametrize(
    ("instruction", "races"),
    [
        ("MOV R91, R1", True),
        ("MOV R92, R1", False),
        ("MOV R1, R88", False),
        ("@P0 MOV R88, R1", True),
        ("LDS.64 R86, [R1]", False),
        ("LDS.128 R86, [R1]", True),
        ("LDSM.16.M88.4 R88, [R1]", True),
        ("IMAD.WIDE R87, R1, 0x4, R2", True),
        ("SHFL.BFLY PT, R89, R8, 0x8, 0x1f", True),
        ("FSETP.GT.AND P0, PT, R88, R89, PT", False),
        ("STS [R88], R89", False),
        ("HGMMA.64x64x16.F32.BF16 R64, gdesc[UR4], R64", True),
    ],
)
def test_each_kind_of_write(instruction, races):
    assert bool(scan(f"{FROM_REGISTERS}, gsb0", instruction, wait(0), "EXIT").races) == races


def test_a_wait_ends_only_the_older_groups_and_only_on_its_own_path():
    first, second = f"{FROM_REGISTERS}, gsb0", f"{FROM_SHARED}, gsb0"
    assert not scan(first, second, wait(1), "MOV R88, R1").races
    assert scan(second, first, wait(1), "MOV R88, R1").races == (0x30,)
    assert scan(FROM_REGISTERS, wait(0), "MOV R88, R1").races == (0x20,)  # its group is open
    assert scan(first, "@P0 BRA 0x30", wait(0), "MOV R88, R1").races == (0x30,)
    assert not scan(first, "BRA 0x30", "MOV R88, R1", wait(0), "MOV R88, R1").races


def test_a_lucky_allocation_is_still_a_fault():
    products = scan(f"{FROM_REGISTERS}, gsb0", wait(1), "@P0 BRA 0x0", wait(0), "EXIT")
    assert products == sass.Products(carried=True)
    (fault,) = cubin.Facts("kernel", 128, 0, [16], [16], "HGMMA", products).faults()
    assert fault.startswith("race")


def test_products_are_serialised_when_a_full_wait_follows_each():
    closed = f"{FROM_SHARED}, gsb0"
    assert scan(closed, wait(0), closed, wait(0)).serialised
    assert not scan(FROM_SHARED, closed, wait(0)).serialised
    assert not scan(closed, wait(1), closed, wait(0)).serialised
    assert not scan(closed, wait(0)).serialised


def test_a_loop_is_pipelined_only_if_it_fetches_ahead_itself():
    body = (f"{FROM_SHARED}, gsb0", wait(1))
    assert scan(COPY, *body, "@P0 BRA 0x0").pipelined
    assert not scan(COPY, *body, "@P0 BRA 0x10", "@P1 BRA 0x0").pipelined
    assert not scan("LDG.E.128 R4, desc[UR8][R2.64]", *body, "@P0 BRA 0x0").pipelined
    assert not scan(COPY, *body, *body).pipelined
    assert scan(*body, COPY, *body).pipelined
