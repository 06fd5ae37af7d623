"""Has a `Trainer` log routing health with each training loss, and record a trace."""

import functools
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import transformers

from .._compat.transformers import LoggingOverrides
from .._util.files import FilePath
from ..parallel.health import PREFIX, is_of_a_layer, routing_health
from ..tools.record.window import TraceWindow

#: transformers' and TRL's callbacks of these names print all that is logged.
_PRINTERS = frozenset(("PrinterCallback", "ProgressCallback", "RichProgressCallback"))
_PRINTED = frozenset(PREFIX + name for name in ("expert_skew", "idle_experts", "dropped_fraction", "entropy"))


class HealthLoggingTrainer(LoggingOverrides):
    """The part of `ExpertParallelMixin` that logs `routing_health`, and records a trace."""

    _unlogged: dict[str, float] | None = None

    def __init__(
        self, *args: Any, log_routing: bool, trace: FilePath | None, trace_steps: int | range, **options: Any
    ) -> None:
        self._logs_routing = log_routing
        self._trace = TraceWindow(trace, trace_steps)
        super().__init__(*args, **options)
        if trace is not None:
            self.add_callback(_Tracing(self._trace))

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if self._logs_routing:
            routing_health(self.model)  # Earlier passes are not part of this run.
        with closing(self._trace):
            return super().train(*args, **kwargs)

    @contextmanager
    def _while_logging_step(self) -> Iterator[None]:
        """Every rank comes here, which is not true of `log`. So this is the place for the collective."""
        self._unlogged = routing_health(self.model) if self._logs_routing else None
        try:
            yield
        finally:
            self._unlogged = None

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if not self._unlogged or "loss" not in logs:
            super().log(logs, *args, **kwargs)
            return
        figures, self._unlogged = self._unlogged, None
        logs.update(figures)
        earlier = len(self.state.log_history)
        with _printing_little(self.callback_handler.callbacks):
            super().log(logs, *args, **kwargs)
        # Each checkpoint holds the whole history, which the layers' figures would make a hundred times as large.
        for entry in self.state.log_history[earlier:]:
            for key in filter(is_of_a_layer, figures):
                entry.pop(key, None)


@contextmanager
def _printing_little(callbacks: list[Any]) -> Iterator[None]:
    """Keeps most figures off the console. All callbacks are given one dict, so the printers get a filter."""
    printers = [each for each in callbacks if any(kind.__name__ in _PRINTERS for kind in type(each).__mro__)]
    methods = [printer.on_log for printer in printers]
    for printer, on_log in zip(printers, methods, strict=True):
        printer.on_log = functools.partial(_log_little, on_log)
    try:
        yield
    finally:
        for printer, on_log in zip(printers, methods, strict=True):
            printer.on_log = on_log


def _log_little(on_log: Callable[..., Any], *args: Any, logs: dict[str, float], **kwargs: Any) -> Any:
    shown = {key: value for key, value in logs.items() if key in _PRINTED or not key.startswith(PREFIX)}
    return on_log(*args, logs=shown, **kwargs)


class _Tracing(transformers.TrainerCallback):
    def __init__(self, trace: TraceWindow) -> None:
        self._trace = trace

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._trace.begin_run(kwargs["model"])

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._trace.end_step(kwargs["model"])

    def on_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self._trace.end_evaluation()
