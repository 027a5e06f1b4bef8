"""The oracle's slots, from an explicit queue for each expert and group."""

import itertools
import math
from fractions import Fraction
from types import SimpleNamespace
from typing import NamedTuple

import torch


class NearTies(NamedTuple):
    """The slots and logits under test, and how far rounding may have moved a score."""

    slot: torch.Tensor
    logits: torch.Tensor
    relative: float
    absolute: float


def _follow_near_ties(queues, urgency, top_k, near_ties):
    """Puts each queue in the order under test, which may differ from ours only by rounding."""
    slot, logits = near_ties.slot.flatten().tolist(), near_ties.logits.cpu()
    for queue in queues:
        queue.sort(key=lambda choice: slot[choice] if slot[choice] >= 0 else math.inf)
        for first, second in itertools.pairwise(queue):
            wrong = f"choice {first} is ahead of choice {second}"
            least = urgency[second] * (1 - near_ties.relative) - near_ties.absolute
            assert urgency[first] >= least, wrong
            if urgency[first] == urgency[second] and first > second:
                assert not torch.equal(logits[first // top_k], logits[second // top_k]), wrong


def assign(
    expert,
    gate,
    urgency,
    experts,
    *,
    capacity_factor=1.25,
    capacity=None,
    group_size=None,
    priority="position",
    layout="padded",
    near_ties=None,
):
    """Queues `[T, k]` choices, of which -1 is none. Indices come back as flat lists."""
    tokens, top_k = expert.shape
    groups, size = (tokens // group_size, group_size) if group_size else (1, tokens)
    if capacity is None and capacity_factor is not None:
        capacity = max(1, math.floor(Fraction(str(capacity_factor)) * top_k * size / experts))
    expert = expert.flatten().tolist()

    queues = {}
    for choice, e in enumerate(expert):
        if e >= 0:
            queues.setdefault((e, choice // top_k // size), []).append(choice)
    if priority == "gate":
        urgency = urgency.flatten().nan_to_num(nan=math.inf).tolist()
        for queue in queues.values():
            queue.sort(key=lambda choice: -urgency[choice])
        if near_ties:
            _follow_near_ties(queues.values(), urgency, top_k, near_ties)

    rows, counts, kept, offsets = [], [0] * experts, [0] * experts, []
    for e in range(experts):
        for group in range(groups):
            queue = queues.get((e, group), [])
            admitted = queue[:capacity]
            counts[e] += len(queue)
            kept[e] += len(admitted)
            rows += admitted + [-1] * (capacity - len(admitted) if layout == "padded" else 0)
        offsets.append(len(rows))
    rows += [-1] * (len(expert) - len(rows) if layout == "packed" else 0)
    slot = [-1] * len(expert)
    for row, choice in enumerate(rows):
        if choice >= 0:
            slot[choice] = row

    return SimpleNamespace(
        expert=expert,
        gate=gate[:, 0] if top_k == 1 else gate,
        slot=slot,
        token=[choice // top_k for choice in rows],
        counts=counts,
        kept=kept,
        offsets=offsets,
        capacity=capacity,
        top_k=top_k,
        buffer_shape=(experts, groups * capacity) if layout == "padded" else (len(expert),),
    )
