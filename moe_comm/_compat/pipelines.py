"""Private parts of torch's pipeline schedules."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .lookup import private, require

_SCHEDULES = "torch.distributed.pipelining.schedules"
_NEEDED_IN_SCHEDULE = (
    "_assert_unsharded",
    "_maybe_compute_loss",
    "_maybe_get_loss",
    "_n_microbatches",
    "_stages",
    "_step_microbatches",
    "backward_counter",
    "bwd_recv_ops",
    "fwd_recv_ops",
    "pipeline_order_with_comms",
    "register_custom_function",
)
_NEEDED_IN_STAGE = (
    "backward_maybe_with_nosync",
    "backward_one_chunk",
    "forward_one_chunk",
    "get_local_bwd_output",
    "set_local_bwd_input",
    "set_local_fwd_input",
)


class PipelineRuntime:
    """A schedule with several stages on a rank.

    torch lets a custom function serve one kind of action, but keeps the functions for the plain actions private. So
    `_forward` and `_backward` here do what the schedule itself does for those.
    """

    def __init__(self, schedule: Any) -> None:
        require("torch", schedule, *_NEEDED_IN_SCHEDULE)
        for stage in schedule._stages:
            require("torch", stage, *_NEEDED_IN_STAGE)
        self._schedule = schedule
        self._stages = {stage.stage_index: stage for stage in schedule._stages}
        self._step_arguments: dict[str, Any] = {}
        self.modules = [stage.submod for stage in schedule._stages]
        self.device = torch.device(schedule._stages[0].device)

    @staticmethod
    def serves(schedule: object) -> bool:
        """Whether `schedule` is of this kind. Raises if it is no pipeline schedule at all."""
        if not isinstance(schedule, private(f"{_SCHEDULES}:_PipelineSchedule")):
            raise TypeError(f"schedule must be one of torch.distributed.pipelining, not {type(schedule).__name__}")
        return isinstance(schedule, private(f"{_SCHEDULES}:_PipelineScheduleRuntime"))

    @property
    def splits_backward(self) -> bool:
        """Whether the schedule computes the weights' gradients apart from those of the inputs."""
        kind = private(f"{_SCHEDULES}:_ComputationType").BACKWARD_WEIGHT
        actions = self._schedule.pipeline_order_with_comms[self._schedule.rank]
        return any(action.computation_type == kind for action in actions)

    def after_split_last_backward(self, function: Callable[[nn.Module], None]) -> None:
        """Calls `function` on a stage's module if its step has ended with weight gradients, which call no hooks."""

        def wrap(stage: Any) -> None:
            run = stage.backward_maybe_with_nosync

            def backward(kind: str, arguments: Any, last_backward: bool = False) -> Any:
                result = run(kind, arguments, last_backward and kind != "weight")
                if last_backward and kind == "weight":
                    function(stage.submod)
                return result

            stage.backward_maybe_with_nosync = backward

        for stage in self._stages.values():
            wrap(stage)

    def on_paired_passes(self, function: Callable[[Callable[[], None], Callable[[], None]], None]) -> None:
        """Has `function(forward, backward)` run each pair of passes that the schedule allows to overlap."""

        def serve(action: Any, context: Any) -> None:
            forward, backward = action.sub_actions
            self._receive(forward, self._schedule.fwd_recv_ops)
            self._receive(backward, self._schedule.bwd_recv_ops)
            function(functools.partial(self._forward, forward, context), functools.partial(self._backward, backward))

        # The context that `serve` gets lacks the step's other arguments, such as `loss_kwargs`, so they are noted here.
        run = self._schedule._step_microbatches

        @functools.wraps(run)
        def step(*args: Any, **kwargs: Any) -> Any:
            self._step_arguments = inspect.signature(run).bind(*args, **kwargs).arguments
            return run(*args, **kwargs)

        self._schedule._step_microbatches = step
        self._schedule.register_custom_function(private(f"{_SCHEDULES}:_ComputationType").OVERLAP_F_B, serve)

    def _receive(self, action: Any, receives: dict[tuple[int, int], list[Any]]) -> None:
        self._schedule._assert_unsharded(self._stages[action.stage_index])
        for work in receives.pop((action.stage_index, action.microbatch_index), ()):
            work.wait()

    def _forward(self, action: Any, context: Any) -> None:
        stage = self._stages[action.stage_index]
        number = action.microbatch_index
        given = self._step_arguments
        inputs = context.arg_mbs[number], context.kwarg_mbs[number]
        output = stage.forward_one_chunk(number, *inputs, save_forward_output=given.get("return_outputs", True))
        options = [given["loss_kwargs"]] if "loss_kwargs" in given else []
        self._schedule._maybe_compute_loss(stage, output, context.target_mbs, number, *options)
        if following := self._stages.get(action.stage_index + 1):
            following.set_local_fwd_input(output, number)

    def _backward(self, action: Any) -> None:
        schedule = self._schedule
        stage = self._stages[action.stage_index]
        number = action.microbatch_index
        is_whole = action.computation_type == private(f"{_SCHEDULES}:_ComputationType").FULL_BACKWARD
        is_last = False
        if is_whole:
            schedule.backward_counter[action.stage_index] += 1
            is_last = schedule.backward_counter[action.stage_index] == schedule._n_microbatches
        stage.backward_one_chunk(number, schedule._maybe_get_loss(stage, number), is_whole, is_last)
        if previous := self._stages.get(action.stage_index - 1):
            previous.set_local_bwd_input(stage.get_local_bwd_output(number), number)
