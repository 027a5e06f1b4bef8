"""`routing_report`, and the `Routing` record itself."""

import dataclasses

import pytest
import torch
from torch.utils import _pytree as pytree

import switch_kernels as sk
from tests.support.steps import INDICES, VALUES, logits_for


def test_the_report_shows_the_drops_of_each_factor(device, tmp_path):
    load = [300] * 4 + [200] * 8 + [104] * 36 + [103] * 16
    choices = torch.arange(64).repeat_interleave(torch.tensor(load))
    routing = sk.route_logits(logits_for(choices, 64, device))
    assert (routing.capacity, (routing.slot < 0).sum().item()) == (160, 880)
    report = sk.routing_report(routing, [1.25, 2])
    assert report.load == tuple(load)
    assert report.outcomes[0] == (1.25, 160, 880, 880 / 8192, 10240, 2928)
    assert report.outcomes[1] == (2, 256, 176, 176 / 8192, 16384, 8368)
    assert str(report).splitlines()[-2].split() == ["1.25", "160", "880", "10.7%", "10240", "2928"]
    assert [bar.get_height() for bar in report.plot().axes[0].patches] == load


@pytest.mark.parametrize("top_k", [1, 3])
def test_the_report_follows_groups_padding_and_choices(top_k):
    logits = torch.randn(6, 20, 4)
    options = {"group_size": 20, "mask": torch.rand(6, 20) > 0.2, "top_k": top_k}
    report = sk.routing_report(sk.route_logits(logits, **options), [0.5, 1])
    assert sum(report.load) == top_k * options["mask"].sum()
    assert len(report.outcomes) == 2
    for outcome in report.outcomes:
        routing = sk.route_logits(logits, capacity_factor=outcome.capacity_factor, **options)
        assert outcome.capacity == routing.capacity
        assert outcome.drop_rate == pytest.approx(routing.drop_rate.item())
        assert outcome.idle_slots == (routing.token < 0).sum()


def test_the_report_on_a_callers_choices():
    routing = sk.route_choices(torch.tensor([[0, 0], [0, 7], [1, 0]]), torch.ones(3, 2), 2)
    report = sk.routing_report(routing, [1])
    assert (report.load, report.outcomes) == ((4, 1), ((1, 3, 1, 0.2, 6, 2),))


def test_the_report_under_another_default_device():
    routing = sk.route_logits(torch.randn(30, 4), group_size=10)
    expected = sk.routing_report(routing)
    with torch.device("meta"):
        assert sk.routing_report(routing) == expected


def test_routing_is_an_immutable_pytree():
    routing = sk.route_logits(torch.randn(2, 3, 4, requires_grad=True))
    detached = pytree.tree_map(torch.Tensor.detach, routing)
    assert routing.gate.requires_grad
    assert not detached.gate.requires_grad
    assert (detached.shape, detached.capacity, detached.layout) == ((2, 3), 1, "padded")
    with pytest.raises(AttributeError):
        routing.capacity = 2


@pytest.mark.parametrize("own_choices", [False, True])
def test_detach_and_to(device, own_choices):
    routing = sk.route_logits(torch.randn(40, 5).to(device).requires_grad_(), top_k=3)
    if own_choices:
        routing = sk.route_choices(routing.expert, routing.gate, 5)
    logged, moved = routing.detach().to("cpu"), routing.to("meta")
    assert routing.gate.requires_grad
    assert logged.top_k == moved.top_k == 3
    for name in (field.name for field in dataclasses.fields(routing)):
        value = getattr(routing, name)
        if name in INDICES + VALUES and value is not None:
            torch.testing.assert_close(getattr(logged, name), value.cpu(), rtol=0, atol=0)
            assert not getattr(logged, name).requires_grad
            assert getattr(moved, name).is_meta
        else:
            assert getattr(logged, name) == getattr(moved, name) == value
