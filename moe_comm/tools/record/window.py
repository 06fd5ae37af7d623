"""Records some steps of a run whose loop belongs to a trainer."""

from contextlib import ExitStack

from ..._util.files import FilePath, resolved
from ..._util.validation import require_positive_int
from ...comm.failures import raising_together
from ...comm.groups import world_group
from ...parallel.discovery import Model
from .recorder import Recorder, record_traffic

#: `report` needs twice as many steps as the warm-up takes, and reads no more than 100 typical ones.
DEFAULT_STEPS = 50


class TraceWindow:
    """Follows a trainer's steps, and records those among `steps` into `folder`. With no folder, it does nothing.

    Steps are counted from 0 each time that training starts or resumes.
    """

    def __init__(self, folder: FilePath | None, steps: int | range) -> None:
        if not isinstance(steps, range):
            require_positive_int(trace_steps=steps)
            steps = range(steps)
        if not steps or steps.start < 0 or steps.step != 1:
            raise ValueError(f"trace_steps must be consecutive steps from 0 on, such as range(100, 150), not {steps}")
        self._folder = None if folder is None else resolved(folder)
        self._steps = steps
        self._next_step = 0
        self._recorder: Recorder | None = None
        self._recording = ExitStack()

    def begin_run(self, model: Model) -> None:
        """Every rank calls this and `end_step`."""
        self.close()
        self._next_step = 0
        self._open_if_due(model)

    def end_step(self, model: Model) -> None:
        if self._recorder is not None:
            self._recorder.step()
        self._next_step += 1
        if self._next_step == self._steps.stop:
            self.close()
        self._open_if_due(model)

    def end_evaluation(self) -> None:
        """Makes an evaluation a step of its own in the trace, which `report` then sets apart."""
        if self._recorder is not None:
            self._recorder.step()

    def close(self) -> None:
        """Ends the trace. It calls no collective, so a rank may call it alone after an exception."""
        self._recorder = None
        self._recording.close()

    def _open_if_due(self, model: Model) -> None:
        if self._folder is not None and self._next_step == self._steps.start:
            with raising_together(world_group(), RuntimeError, ValueError):
                self._recorder = self._recording.enter_context(record_traffic(model, self._folder))
