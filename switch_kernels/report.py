"""What one routing says about the experts' load and the choice of capacity factor."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch

from switch_kernels.options import expert_capacity
from switch_kernels.routing import Routing

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class CapacityOutcome(NamedTuple):
    """What one capacity factor would do with the same choices."""

    capacity_factor: float
    capacity: int
    dropped: int
    drop_rate: float
    slots: int
    idle_slots: int


@dataclass(frozen=True)
class RoutingReport:
    """`load` is how many choices named each expert. `str()` gives a table."""

    load: tuple[int, ...]
    outcomes: tuple[CapacityOutcome, ...]
    top_k: int = 1

    @property
    def _unit(self) -> str:
        return "tokens" if self.top_k == 1 else "choices"

    def __str__(self) -> str:
        load = self.load
        lines = [
            f"{sum(load)} {self._unit} over {len(load)} experts; load min {min(load)}, "
            f"mean {sum(load) / len(load):.1f}, max {max(load)}",
            "experts  load",
            *(
                f"{first:>7} " + "".join(f" {n:>7}" for n in load[first : first + 8])
                for first in range(0, len(load), 8)
            ),
            "factor  capacity  dropped  drop rate    slots  idle slots",
        ]
        lines += [
            f"{factor:>6g}  {capacity:>8}  {dropped:>7}  {rate:>9.1%}  {slots:>7}  {idle:>10}"
            for factor, capacity, dropped, rate, slots, idle in self.outcomes
        ]
        return "\n".join(lines)

    def plot(self) -> "Figure":
        """The load per expert, beside drops and idle slots per factor. Needs matplotlib."""
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator, PercentFormatter

        figure = Figure(figsize=(10, 3.5), layout="constrained")
        left, right = figure.subplots(1, 2)
        left.bar(range(len(self.load)), self.load)
        left.axhline(sum(self.load) / len(self.load), color="black", ls="--", label="even load")
        left.set(xlabel="expert", ylabel=self._unit, title="Load")
        left.xaxis.set_major_locator(MaxNLocator(integer=True))
        left.legend()
        factors = [outcome.capacity_factor for outcome in self.outcomes]
        idle = [outcome.idle_slots / max(1, outcome.slots) for outcome in self.outcomes]
        right.plot(
            factors, [o.drop_rate for o in self.outcomes], "o-", label=f"{self._unit} dropped"
        )
        right.plot(factors, idle, "s-", label="slots idle (padded layout)")
        right.set(xlabel="capacity factor", title="Cost of each capacity factor")
        right.yaxis.set_major_formatter(PercentFormatter(1))
        right.legend()
        return figure


def routing_report(
    routing: Routing, capacity_factors: Iterable[float] = (1.0, 1.25, 1.5, 2.0)
) -> RoutingReport:
    """Replays the routing's choices, in its groups, at each factor. Copies them to the host."""
    if not isinstance(routing, Routing):
        raise TypeError(f"routing must be a Routing, got {type(routing).__name__}")
    expert, experts = routing.expert.flatten().cpu().long(), len(routing.counts)
    groups = routing.groups
    group_size = len(expert) // max(1, groups)  # in choices
    queue = torch.arange(len(expert), device="cpu") // max(1, group_size) * experts + expert
    lengths = queue[expert >= 0].bincount()
    load = tuple(routing.counts.tolist())
    real, outcomes = sum(load), []
    for factor in capacity_factors:
        capacity = expert_capacity(group_size, experts, factor)
        dropped, slots = int((lengths - capacity).clamp(min=0).sum()), experts * groups * capacity
        rate, idle = dropped / max(1, real), slots - (real - dropped)
        outcomes.append(CapacityOutcome(factor, capacity, dropped, rate, slots, idle))
    return RoutingReport(load, tuple(outcomes), routing.top_k)
