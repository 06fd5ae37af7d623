"""How much of a shared expert's time, forward and backward, is hidden behind the exchanges."""

from common import FINE, benchmark, layer_and_tokens, report, step_of

import moe_comm as mc
from moe_comm.tools.diagnostics.measure import median_seconds

with benchmark() as topology:
    (routed, x), (both, _) = layer_and_tokens(topology), layer_and_tokens(topology)
    both.shared_expert = mc.GatedMLP(FINE.hidden, 1024).to(topology.device)
    steps = {"routed": step_of(routed, x), "shared": step_of(both.shared_expert, x), "both": step_of(both, x)}
    seconds = median_seconds(steps, topology.device, rounds=9)
    hidden = 1 - (seconds["both"] - seconds["routed"]) / seconds["shared"]
    report(**{f"{name}_ms": 1e3 * took for name, took in seconds.items()}, hidden_share=hidden)
