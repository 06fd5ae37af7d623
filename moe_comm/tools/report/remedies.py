"""What can be changed in the model that was recorded. No remedy names a setting that the model lacks."""

import shlex
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...comm.activity import Activity
from ..traces.figures import ratio
from ..traces.records import Phase
from ..traces.summary import Summary
from .step_times import StepTimes

_TOKEN_PHASES = (Phase.DISPATCH, Phase.COMBINE, Phase.COMBINE_BACKWARD, Phase.DISPATCH_BACKWARD)


class Remedy(NamedTuple):
    action: str
    line: str  # to paste
    seconds_saved: float | None = None  # predicted, in a step


class Remedies:
    """The remedies that fit one layer's settings. Traces before version 3 have none, and get those for any model."""

    def __init__(self, summary: Summary, layer: int) -> None:
        self._summary = summary
        self._layer = layer
        name = summary.names[layer]
        header = summary.trace.header_of(name)
        setups: list[dict[str, Any]] = header.setups or [{}]
        self._setup = setups[list(header.layers).index(name) % len(setups)]
        self._dispatch: dict[str, str] = self._setup.get("dispatch", {})
        self._on_gpu = header.device == "cuda"
        self.trains = bool(summary.totals["trained"].any())
        self._trace = shlex.quote(str(summary.trace.path))

    def config(self, **changes: str | None) -> str:
        """Returns a line with the recorded settings and `changes`, in which None takes a setting out."""
        settings = {**self._dispatch, **changes}
        arguments = ", ".join(f"{name}={value}" for name, value in settings.items() if value is not None)
        line = f"dispatch = mc.DispatchConfig({arguments})"
        return line if self._setup else f"{line}  # with your other settings"

    def for_input(self, seconds: float) -> Remedy:
        pinning = ", pin_memory=True" if self._on_gpu else ""
        line = f"DataLoader(dataset, num_workers=4, persistent_workers=True{pinning})"
        return Remedy("If it is the data loader, let workers prepare the batches ahead of the step.", line, seconds)

    def for_device(self, where: str, seconds: float) -> Remedy:
        line = "nvidia-smi -q -d PERFORMANCE,TEMPERATURE,PIDS" if self._on_gpu else "top -b -n 1 | head -n 15"
        return Remedy(f"Look on {where} for throttling, or for another process that shares the device.", line, seconds)

    def for_unexplained(self, action: str, seconds: float | None = None) -> Remedy:
        column = "self_device_time_total" if self._on_gpu else "self_cpu_time_total"
        line = (
            "with torch.profiler.profile() as profile:\n    step()  # one step of your loop\n"
            f'print(profile.key_averages().table(sort_by="{column}", row_limit=15))'
        )
        return Remedy(action, line, seconds)

    def for_batches(self, seconds: float) -> Remedy:
        line = "batches = torch.cat(sequences).split(tokens_per_batch)"
        return Remedy("Pack the sequences, so that every rank gets equally many tokens.", line, seconds)

    def for_load(self, seconds: float, lasting: float) -> Remedy:
        """Returns the remedy for hot experts. `lasting` is the part of `seconds` from those hot in every step."""
        can_lend = self._setup.get("stacked", False) and "max_tokens" not in self._dispatch
        can_place = self._setup.get("data_parallel") not in ("fsdp", "host")
        if can_lend and self._dispatch.get("rebalance") == "False":
            action = "Let busy ranks lend their hot experts to idle ones, which they do where that pays."
            return Remedy(action, self.config(rebalance=None), seconds)
        if can_place and lasting > seconds / 2:
            action = "Compute a placement that spreads the load, and give it to parallelize as placement=."
            if not self._setup:
                action += " FSDP takes none."
            return Remedy(action, f"moe-comm place {self._trace} --output placement.json", lasting)
        line = self.balancing()
        if self.trains and line:
            return Remedy("Have the router learn to spread its tokens. This changes training.", line, seconds)
        return Remedy("See whether another layout of the experts would be faster.", f"moe-comm plan {self._trace}")

    def for_unknown_link(self) -> Remedy:
        nodes = self._summary.nodes
        first_node = self._summary.trace.headers[0].host or "FIRST_NODE"
        several = f"--nnodes {nodes.max() + 1} --rdzv-backend c10d --rdzv-endpoint {shlex.quote(first_node)}"
        launch = f"torchrun {several if nodes.any() else '--standalone'} --nproc-per-node {np.bincount(nodes).max()}"
        action = "Measure the links by running this on each node, and compare the result with the hardware's rating."
        return Remedy(action, f"{launch} -m moe_comm bench collectives")

    def balancing(self) -> str | None:
        """Returns a line that makes this model's router even out its load, or try twice as hard."""
        settings = self._setup.get("balancing", {})

        def doubled(name: str) -> float:
            return 2 * settings[name] if settings[name] else 0.01

        if "router_aux_loss_coef" in settings:
            value = doubled("router_aux_loss_coef")
            return f"from_pretrained(..., output_router_logits=True, router_aux_loss_coef={value:g})"
        name = "bias_update_rate" if settings.get("bias_update_rate") else "balance_loss"
        return f"mc.TopKRouter(..., {name}={doubled(name):g})" if name in settings else None

    def for_transfer(self, times: StepTimes) -> Iterator[Remedy]:
        """Yields the remedies for a slow link. Each saving is that of one change alone, if time follows the bytes."""
        summary, totals, dispatch = self._summary, self._summary.totals, self._dispatch
        tokens = times.mean(*(phase.name for phase in _TOKEN_PHASES))
        # The counts are so few bytes that their time is an exchange's latency, which fewer bytes do not shorten.
        on_the_wire = max(tokens - (4 if self.trains else 2) * times.mean(Phase.COUNTS.name), 0)
        sent = sum(summary.sent(Activity[phase.name]) for phase in _TOKEN_PHASES)

        per_value = ratio(
            summary.sent(Activity.DISPATCH), summary.sent(Activity.DISPATCH, "rows") * totals["hidden"].max()
        )
        width = min(int(totals["itemsize"].max()), int(per_value))
        if "wire_dtype" not in dispatch and width > 2:
            action = "Send the tokens in bf16, which rounds them on their way."
            yield Remedy(action, self.config(wire_dtype="torch.bfloat16"), on_the_wire * (1 - 2 / width))
        elif "float8" not in dispatch.get("wire_dtype", "") and width >= 2:
            action = "Send the tokens to the experts in FP8. That changes the results a little, so check the loss."
            yield Remedy(action, self.config(wire_dtype="torch.float8_e4m3fn"), on_the_wire / 4)
        if padding := float(ratio(totals["padding_bytes"].sum(), sent)):
            action = f"Padding is {padding:.0%} of the bytes. Send exact sizes, for one host synchronisation a layer."
            yield Remedy(action, self.config(padded=None, max_tokens=None), on_the_wire * padding)
        share = self._saved_by_hierarchy() if dispatch.get("hierarchical") == "False" else 0
        if share:
            action = "Send each token to a node once, and pass it on inside the node."
            yield Remedy(action, self.config(hierarchical=None), on_the_wire * share)
        again = float(ratio(totals["recomputed"].sum(), (totals["calls"] + totals["recomputed"]).sum()))
        line = self._keeping_rows()
        if again and line:
            action = "Recomputation sends the tokens again. Keep the exchanged rows, which takes more memory."
            yield Remedy(action, line, again * times.mean(Phase.COUNTS.name, Phase.DISPATCH.name, Phase.COMBINE.name))

        # Between the CPUs of one node nothing can be hidden, as the cores that compute also move the rows.
        if self._on_gpu or totals["inter_node_bytes"].any():
            yield from self._for_overlap(times, tokens)

    def _keeping_rows(self) -> str | None:
        arguments = "use_reentrant=False, context_fn=mc.keep_exchanged_rows"
        if self._setup.get("transformers"):
            return f"model.gradient_checkpointing_enable(gradient_checkpointing_kwargs=dict({arguments}))"
        return None if self._setup.get("data_parallel") == "host" else f"checkpoint(block, x, {arguments})"

    def _for_overlap(self, times: StepTimes, exposed: float) -> Iterator[Remedy]:
        summary, layer = self._summary, self._layer
        if self._dispatch.get("chunks") == "1":
            action = "Let the layer split its batch, so that one part travels while another is computed."
            yield Remedy(action, self.config(chunks=None), min(exposed, times.mean("experts")) / 2)
        batches = ratio(summary.totals["trained"][layer], summary.steps).max()
        owns_loop = self._setup.get("data_parallel", "host") != "host" and len(times.stages) == 1
        if batches >= 2 and owns_loop and not summary.totals["interleaved"].any():
            action = "Run each micro-batch's exchanges behind another micro-batch's computation."
            line = "losses = mc.accumulate_gradients(model, micro_batches, loss_fn)"
            yield Remedy(action, line, (1 - 1 / batches) * min(exposed, times.mean("experts", "other", "between")))

    def _saved_by_hierarchy(self) -> float:
        """Returns the share of the rows between nodes that two hops would spare, if the experts are contiguous."""
        trace = self._summary.trace
        name = self._summary.names[self._layer]
        nodes = self._summary.nodes[trace.header_of(name).group]
        ids = [sample.ids for of_rank in trace.samples(name)[:4] for sample in of_rank[:4]]
        if not ids or len(set(nodes)) == 1:
            return 0
        members = [np.where(call < 0, -1, call.astype(int) * len(nodes) // trace.layers[name]) for call in ids]

        def destinations(places: np.ndarray) -> int:
            """Counts each token's distinct places, and leaves out those that are -1."""
            return int((np.diff(np.sort(places), prepend=-1) > 0).sum())

        by_node = sum(destinations(np.where(call < 0, -1, nodes[call])) for call in members)
        return 1 - float(ratio(by_node, sum(map(destinations, members))))
