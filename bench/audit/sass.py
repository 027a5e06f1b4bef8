"""Follows the asynchronous products (`wgmma`, or `HGMMA` in SASS) through a kernel's machine code.

An `HGMMA` whose second operand is `Rn` reads `Rn` to `Rn+3` for as long as it runs. `gsb0` on it
closes a group, and `WARPGROUP.DEPBAR.LE gsb0, m` waits until only the last m groups are running.
ptxas before 13.3 can reuse those registers too early (triton-lang/triton#9433).
"""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@\S+\s+)?([A-Z][\w.]*)\s*([^;]*?)\s*;")
_NO_RESULT = {"BAR", "BRX", "CALL", "FCHK", "JMX", "NANOSLEEP", "RET", "WARPSYNC"}
_WIDE_RESULTS = (
    (r"\.128\b|^LDSM.*\.4$|^[HID]MMA", 4),
    (r"\.64\b|\.WIDE|^CS2R$|^LDSM.*\.2$|^D(ADD|MUL|FMA)|^[FI]2F\.F64|^F2I\.[SU]64", 2),
)

Running = dict[int, int]  # each register being read, and the groups closed since its product began


class Instruction(NamedTuple):
    address: int
    guarded: bool
    opcode: str
    operands: list[str]

    @property
    def family(self) -> str:
        return self.opcode.partition(".")[0]

    @property
    def is_product(self) -> bool:
        return self.family.endswith("GMMA")

    @property
    def groups_left(self) -> int | None:
        """For a wait, how many groups it leaves running."""
        return int(self.operands[1], 16) if self.opcode.startswith("WARPGROUP.DEPBAR") else None

    @property
    def target(self) -> int | None:
        jumps = self.family in ("BRA", "CALL") and self.operands[-1].startswith("0x")
        return int(self.operands[-1], 16) if jumps else None

    @property
    def falls_through(self) -> bool:
        always = self.opcode == "BRA" and len(self.operands) == 1
        return self.guarded or not (always or self.family in ("EXIT", "RET"))

    def written(self) -> range:
        if self.family in _NO_RESULT or not self.operands:
            return range(0)
        after_predicate = len(self.operands) > 1 and bool(re.fullmatch(r"P[T\d]", self.operands[0]))
        if self.is_product:
            count = int(self.opcode.split("x")[1]) // 2
        else:
            count = next((n for wide, n in _WIDE_RESULTS if re.search(wide, self.opcode)), 1)
        return _registers(self.operands[after_predicate], count)


class Products(NamedTuple):
    """What a kernel's asynchronous products do.

    `races` has the address of each write to a register that a running product reads. `carried` says
    that such a product runs on into a loop's next iteration, where only a lucky allocation of
    registers prevents a race. `serialised` says that each product waits for the one before it.
    `pipelined` says that each loop of products, unrolled or not, fetches tiles asynchronously.
    """

    races: tuple[int, ...] = ()
    carried: bool = False
    serialised: bool = False
    pipelined: bool = False


def _registers(operand: str, count: int) -> range:
    first = re.fullmatch(r"-?R(\d+)(\.reuse)?", operand)
    return range(int(first[1]), int(first[1]) + count) if first else range(0)


def parse(sass: str) -> list[Instruction]:
    """One function, as `cuobjdump -sass` prints it."""
    return [
        Instruction(int(address, 16), bool(guard), opcode, operands.split(", ") if operands else [])
        for address, guard, opcode, operands in _LINE.findall(sass)
    ]


def _after(instruction: Instruction, running: Running) -> Running:
    if instruction.is_product:
        running = running | dict.fromkeys(_registers(instruction.operands[1], 4), 0)
        if instruction.operands[-1] == "gsb0" and not instruction.guarded:
            running = {register: age + 1 for register, age in running.items()}
    elif (left := instruction.groups_left) is not None and not instruction.guarded:
        running = {register: age for register, age in running.items() if age <= left}
    return running


def _running_before(code: list[Instruction]) -> dict[int, Running]:
    """What may be running, on any path, as each reachable instruction starts."""
    index_of = {instruction.address: index for index, instruction in enumerate(code)}

    def successors(index: int) -> Iterator[int]:
        if code[index].family == "BRX":  # the listing does not show its targets
            yield from range(index + 1, len(code))
        if (target := code[index].target) is not None:
            yield index_of[target]
        if code[index].falls_through and index + 1 < len(code):
            yield index + 1

    before: dict[int, Running] = {0: {}}
    pending = [0]
    while pending:
        index = pending.pop()
        running = _after(code[index], before[index])
        for successor in successors(index):
            known = before.get(successor, {})
            younger = {r: age for r, age in running.items() if age < known.get(r, age + 1)}
            if younger or successor not in before:
                before[successor] = known | younger
                pending.append(successor)
    return before


def _product_loops(code: list[Instruction]) -> list[list[Instruction]]:
    """The innermost loops that hold a product. Each ends with its branch back."""
    loops = [
        [inside for inside in code if end.target <= inside.address <= end.address]
        for end in code
        if end.family == "BRA" and end.target is not None and end.target < end.address
    ]
    # Code placed after the kernel's end, such as a barrier's retry, also jumps back.
    loops = [loop for loop in loops if all(i.family != "EXIT" or i.guarded for i in loop)]
    loops = [loop for loop in loops if any(inside.is_product for inside in loop)]
    spans = [(loop[0].address, loop[-1].address) for loop in loops]
    return [
        loop
        for loop, (first, last) in zip(loops, spans, strict=True)
        if not any(first <= start and end < last for start, end in spans)
    ]


def _serialised(code: list[Instruction]) -> bool:
    """When ptxas gives up on overlapping (warning C7515), a full wait follows every product."""
    steps = [i for i in code if i.is_product or i.groups_left is not None]
    waited = [then.groups_left == 0 for step, then in pairwise(steps) if step.is_product]
    return len(waited) > 1 and all(waited)


def scan(sass: str) -> Products:
    if "GMMA" not in sass:
        return Products()
    code = parse(sass)
    loops = _product_loops(code)
    running = {code[index].address: now for index, now in _running_before(code).items()}
    # A loop that waits on a barrier may be fed by the tensor memory accelerator from other warps.
    fetches = {"LDGSTS", "UTMALDG", *(["SYNCS"] if "UTMALDG" in sass else [])}
    products = [index for index, instruction in enumerate(code) if instruction.is_product]
    bodies = loops or [code[products[0] : products[-1]]]  # a short loop is unrolled
    return Products(
        races=tuple(
            i.address for i in code if not running.get(i.address, {}).keys().isdisjoint(i.written())
        ),
        carried=any(running.get(loop[-1].address) for loop in loops),
        serialised=_serialised(code),
        pipelined=all(fetches & {i.family for i in body} for body in bodies),
    )
