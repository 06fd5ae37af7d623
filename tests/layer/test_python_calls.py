"""A GPU waits for whatever Python is slower than it, so the calls of a layer's two passes have a budget."""

import sys

import torch
from helpers import needs_cpp, own_tokens, sharded_layer


def calls_of_a_step(trains):
    layer, x = sharded_layer(hidden=32).train(trains), own_tokens(1, 8, 32).requires_grad_(trains)
    grad, events = torch.ones_like(x), []

    def step():
        with torch.set_grad_enabled(trains):
            y = layer(x)
        if trains:
            y.backward(grad)
            layer.zero_grad()

    step()  # The first step fills caches.
    sys.setprofile(lambda frame, event, value: events.append(event))
    try:
        step()
    finally:
        sys.setprofile(None)
    return events.count("call")


@needs_cpp
def test_a_step_on_two_cpu_ranks_stays_within_its_budget(two_ranks):
    assert max(two_ranks.run(calls_of_a_step, True)) <= 900
    assert max(two_ranks.run(calls_of_a_step, False)) <= 520
