"""The exchange of counts, which also shows whether all ranks run the layer in the same way.

Its messages have one size and dtype whatever the settings are, so it completes even when the ranks
disagree. No exchange whose size depends on the settings may come before it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import DeviceMesh

from switch_kernels import checks
from switch_kernels.distributed.collectives import exchange, gather_replicas
from switch_kernels.runtime import private

_DISAGREE = "the ranks of a sharded layer disagree on"
_NOT_NUMBERS = (None, False, True, *checks.FLOATS)


class Settings(NamedTuple):
    """What decides the size, dtype and order of a step's collectives."""

    training: bool
    dtype: torch.dtype
    weight_dtype: torch.dtype | None
    top_k: int
    capacity: int | None
    capacity_factor: float | None
    requires_grad: bool
    trainable_parameters: int
    compiled_without_input_grad: bool


class Traffic(NamedTuple):
    """How many rows move. `sent` and `received` are per rank, and `None` if all runs are equal."""

    arriving: Tensor  # [N] real rows, by sender and then by local expert
    sent: list[int] | None = None
    received: list[int] | None = None


_UNREAD = f"{_DISAGREE} one of: {', '.join(Settings._fields)}"


class Agreement:
    """Exchanges one layer's counts, and raises on every rank if the ranks' settings differ."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh = mesh
        self.agreed: dict[Settings, Tensor] = {}  # kept, since a copy to a GPU would wait for it

    def most_tokens(self, settings: Settings, tokens: Tensor) -> int:
        """The largest of the ranks' token counts, each given N times. Reads the device."""
        _, table = self._exchange(tokens, self._header(settings, tokens.device))
        return max(_read_and_check(table, table[:, -1], self.mesh))

    def exact_traffic(self, settings: Settings, kept: Tensor) -> Traffic:
        """For sending only real rows. Reads the device."""
        arriving, table = self._exchange(kept, self._header(settings, kept.device))
        ranks = self.mesh.size(-1)
        per_rank = torch.cat([kept, arriving]).view(2 * ranks, -1).sum(1)
        sizes = _read_and_check(table, per_rank, self.mesh)
        return Traffic(arriving, sizes[:ranks], sizes[ranks:])

    def fixed_traffic(self, settings: Settings, kept: Tensor, rows: Tensor) -> Traffic:
        """For sending all `rows`. Reads the device only on the first eager call with `settings`."""
        compiling = torch.compiler.is_compiling()
        known = None if compiling else self.agreed.get(settings)
        header = self._header(settings, kept.device) if known is None else known
        arriving, table = self._exchange(kept, header)
        if compiling or known is not None:
            agree = (table[:, : len(header)] == header).all()
            if compiling:
                _assert_before_sending(rows.detach(), agree)
            else:
                private.assert_on_device(agree, _UNREAD)
        else:
            _read_and_check(table, kept[:0], self.mesh)
            self.agreed[settings] = header
        return Traffic(arriving)

    def _header(self, settings: Settings, device: torch.device) -> Tensor:
        numbers = [_encode(value) for value in settings]
        return torch.tensor(numbers, dtype=torch.float64, device=device)

    def _exchange(self, counts: Tensor, header: Tensor) -> tuple[Tensor, Tensor]:
        """The counts for this rank's experts, and a row of header and counts from every rank."""
        ranks = self.mesh.size(-1)
        rows = torch.cat([header.expand(ranks, -1), counts.view(ranks, -1)], dim=1)
        rows = exchange(rows, self.mesh)
        return rows[:, len(header) :].int().flatten(), gather_replicas(rows, self.mesh)


@torch.library.custom_op("switch_kernels_distributed::assert_before_sending", mutates_args=["rows"])
def _assert_before_sending(rows: Tensor, agree: Tensor) -> None:
    """Claims to write `rows`, since a compiler would otherwise send them ahead of the assertion."""
    private.assert_on_device(agree, _UNREAD)


def check_once(values: dict[str, int], mesh: DeviceMesh) -> None:
    """Raises on every rank unless all pass the same values. Reads the device."""
    rows = torch.tensor([list(values.values())], dtype=torch.float64, device=mesh.device_type)
    table = gather_replicas(exchange(rows.repeat(mesh.size(-1), 1), mesh), mesh)
    _check(dict(zip(values, table.T.tolist(), strict=True)), mesh)


@torch.compiler.disable(reason="a sharded layer reads sizes from the device; set a fixed capacity")
def _read_and_check(table: Tensor, sizes: Tensor, mesh: DeviceMesh) -> list[int]:
    """Checks the headers in `table` and returns `sizes`, with one wait for the device."""
    names, ranks = Settings._fields, len(table)
    numbers = torch.cat([table[:, : len(names)].T.flatten(), sizes]).tolist()
    _check({name: numbers[i * ranks : (i + 1) * ranks] for i, name in enumerate(names)}, mesh)
    return [int(size) for size in numbers[len(names) * ranks :]]


def _check(columns: dict[str, list[float]], mesh: DeviceMesh) -> None:
    faults = []
    for name, (first, *rest) in columns.items():
        if any(value != first for value in rest):
            leader, *others = mesh.mesh.flatten().tolist()
            rank, value = next(pair for pair in zip(others, rest, strict=True) if pair[1] != first)
            faults.append(
                f"{name} ({_decode(first)} on rank {leader}, {_decode(value)} on rank {rank})"
            )
    if faults:
        raise RuntimeError(f"{_DISAGREE} {', '.join(faults)}")


def _encode(value: Any) -> float:
    """No setting is negative, which leaves those numbers for the other values."""
    for index, other in enumerate(_NOT_NUMBERS):
        if value is other:
            return -1.0 - index
    return float(value)


def _decode(number: float) -> Any:
    if number < 0:
        return _NOT_NUMBERS[int(-1 - number)]
    return int(number) if number.is_integer() else number
