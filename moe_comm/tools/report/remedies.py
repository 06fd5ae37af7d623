"""What can be changed in the model that was recorded. No remedy names a setting that the model lacks."""

import shlex
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...comm.activity import Activity
from ..traces.figures import ratio
from ..traces.records import Phase
from ..traces.setups import setup_of
from ..traces.summary import Summary
from .defaults import defaults_of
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
        self._setup = setup_of(summary.trace, name)
        self._dispatch: dict[str, str] = self._setup.get("dispatch", {})
        self._on_gpu = header.device == "cuda"
        self._trains = bool(summary.totals["trained"].any())
        self._trains_routers = None if header.model is None else header.model.trains_routers  # None is unknown.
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

    def _supports(self, capability: str) -> bool:
        """Returns whether the layer's transport has a capability. The built-in one has them all."""
        return "transport" not in self._dispatch or capability in self._setup.get("transport_supports", ())

    def for_load(self, seconds: float, lasting: float) -> Remedy:
        """Returns the remedy for hot experts. `lasting` is the part of `seconds` from those hot in every step."""
        # A padded layer lends nothing by default.
        can_lend = self._setup.get("stacked") and "padded" not in self._dispatch and self._supports("supports_lending")
        if can_lend and self._dispatch.get("rebalance") == "False":
            action = "Let busy ranks lend their hot experts to idle ones, which they do where that pays."
            return Remedy(action, self.config(rebalance=None), seconds)
        if lasting > seconds / 2 and self._placement_can_help():
            taker = "hf.from_pretrained or hf.Trainer" if self._setup.get("transformers") else "parallelize"
            action = f"Compute a placement that spreads the load, and give it to {taker} as placement=."
            return Remedy(action, f"moe-comm place {self._trace} --output placement.json", lasting)
        if remedy := self.for_router():
            return remedy._replace(seconds_saved=seconds)
        return Remedy("See whether another layout of the experts would be faster.", f"moe-comm plan {self._trace}")

    def _placement_can_help(self) -> bool:
        if self._setup.get("data_parallel") == "host":  # The framework decides where the experts are.
            return False
        trace = self._summary.trace
        name = self._summary.names[self._layer]
        # With one expert on each rank, only redundant experts would change any rank's load.
        may_be_redundant = self._setup.get("data_parallel") != "fsdp" and self._setup.get("stacked", True)
        return may_be_redundant or trace.layers[name] > len(trace.header_of(name).group)

    def for_unknown_link(self) -> Remedy:
        nodes = self._summary.nodes
        first_node = self._summary.trace.headers[0].host or "FIRST_NODE"
        several = f"--nnodes {nodes.max() + 1} --rdzv-backend c10d --rdzv-endpoint {shlex.quote(first_node)}"
        launch = f"torchrun {several if nodes.any() else '--standalone'} --nproc-per-node {np.bincount(nodes).max()}"
        action = "Measure the links by running this on each node, and compare the result with the hardware's rating."
        return Remedy(action, f"{launch} -m moe_comm bench collectives")

    def for_router(self) -> Remedy | None:
        """Returns the setting that makes this model's router even out its load, or try twice as hard, if one can."""
        settings = self._setup.get("balancing", {})

        def doubled(name: str) -> str:
            return f"{name}={2 * settings[name] if settings[name] else 0.01:g}"

        if not self._trains:
            return None
        if settings.get("bias_update_rate"):  # The bias is a buffer, which moves even if the router is frozen.
            action = "Move the router's bias faster. This changes training."
            return Remedy(action, f"mc.TopKRouter(..., {doubled('bias_update_rate')})")
        if self._trains_routers is False:
            return None
        start = "Have the router" if self._trains_routers else "If the router is not frozen, have it"
        action = f"{start} learn to spread its tokens. This changes training."
        if "router_aux_loss_coef" in settings:
            return Remedy(action, f"from_pretrained(..., output_router_logits=True, {doubled('router_aux_loss_coef')})")
        return Remedy(action, f"mc.TopKRouter(..., {doubled('balance_loss')})") if "balance_loss" in settings else None

    def for_transfer(self, times: StepTimes) -> Iterator[Remedy]:
        """Yields the remedies for a slow link. Each saving is that of one change alone, if time follows the bytes."""
        summary, totals, dispatch = self._summary, self._summary.totals, self._dispatch
        tokens = times.mean(*(phase.name for phase in _TOKEN_PHASES))
        # The counts are so few bytes that their time is an exchange's latency, which fewer bytes do not shorten.
        on_the_wire = max(tokens - (4 if self._trains else 2) * times.mean(Phase.COUNTS.name), 0)
        sent = sum(summary.sent(Activity[phase.name]) for phase in _TOKEN_PHASES)

        per_value = ratio(
            summary.sent(Activity.DISPATCH), summary.sent(Activity.DISPATCH, "rows") * totals["hidden"].max()
        )
        width = min(int(totals["itemsize"].max()), int(per_value))
        can_narrow = self._supports("supports_wire_dtype")
        if can_narrow and "wire_dtype" not in dispatch and width > 2:
            action = "Send the tokens in bf16, which rounds them on their way."
            yield Remedy(action, self.config(wire_dtype="torch.bfloat16"), on_the_wire * (1 - 2 / width))
        elif can_narrow and "float8" not in dispatch.get("wire_dtype", "") and width >= 2:
            action = "Send the tokens to the experts in FP8. That changes the results a little, so check the loss."
            yield Remedy(action, self.config(wire_dtype="torch.float8_e4m3fn"), on_the_wire / 4)
        if padding := float(ratio(totals["padding_bytes"].sum(), sent)):
            action = f"Padding is {padding:.0%} of the bytes. Send exact sizes, for one host synchronisation a layer."
            yield Remedy(action, self.config(padded=None, max_tokens=None), on_the_wire * padding)
        is_flat = dispatch.get("hierarchical") == "False" and "transport" not in dispatch
        if is_flat and defaults_of(summary, self._layer).hierarchical and (share := self._saved_by_hierarchy()):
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
        is_whole = self._dispatch.get("chunks") == "1" and self._supports("supports_chunks")
        if is_whole and defaults_of(summary, layer).chunks > 1:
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
