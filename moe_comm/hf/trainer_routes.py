"""Takes the routes in a data set's `routed_experts` through a `Trainer`, and replays them when it computes the loss."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from .._compat.transformers import BatchOverrides
from .._util.served_routes import split_requests
from ..parallel.routes.batches import Batch
from ..parallel.routes.columns import Columns
from ..parallel.routes.replay import padded, replaying

#: vLLM and SGLang both return a request's routes under this name.
ROUTES = "routed_experts"


class ReplayingTrainer(BatchOverrides):
    """The part of `ExpertParallelMixin` that replays a batch's routes."""

    _further_columns = (ROUTES,)
    _routes: object = None  # of the batch that was prepared last, until its loss is computed

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        had_routes = any(map(_has_routes, (*args, options.get("train_dataset"))))
        if had_routes and not _has_routes(self.train_dataset) and getattr(self.train_dataset, "column_names", None):
            raise ValueError(
                f"{type(self).__name__} has dropped the column {ROUTES!r} while it prepared the data set, so the "
                "routes could not be replayed: turn packing off, or remove that column"
            )

    def _wrap_collator(self, collator: Callable) -> Callable:
        return _RoutesCollator(collator, Columns.of(self.model))

    def _finish_inputs(self, inputs: Any) -> Any:
        if not isinstance(inputs, Mapping) or ROUTES not in inputs:
            return inputs
        unused, self._routes = self._routes, None
        if unused is not None:
            raise RuntimeError(
                f"the {ROUTES} of the last batch were never replayed: call the model inside "
                "`with self.compute_loss_context_manager():`, as Trainer's own steps do"
            )
        self._routes = inputs[ROUTES]
        # The batch itself keeps its routes, since TRL may train on it again.
        return {name: value for name, value in inputs.items() if name != ROUTES}

    @contextmanager
    def compute_loss_context_manager(self) -> Iterator[None]:  # type: ignore[override]
        """Adds the replay of the batch's routes to the context in which `Trainer` calls the model."""
        routes, self._routes = self._routes, None
        with super().compute_loss_context_manager():
            if routes is None:
                yield
            else:
                with replaying(self.model, routes, repeats=True):  # Some losses call the model twice on one batch.
                    yield


def _has_routes(dataset: object) -> bool:
    return ROUTES in (getattr(dataset, "column_names", None) or ())


@dataclass
class _RoutesCollator:
    """Keeps the routes from a collator, which could not pad them, and then lays them out like its batch."""

    collator: Callable
    columns: Columns

    def __call__(self, examples: list[Any]) -> Any:
        if not any(isinstance(example, Mapping) and ROUTES in example for example in examples):
            return self.collator(examples)
        try:
            inputs = self.collator([{key: example[key] for key in example if key != ROUTES} for example in examples])
        except KeyError as error:
            if error.args != (ROUTES,):
                raise
            return self.collator(examples)  # This collator sees to the routes itself.
        batch = Batch.of_arguments(inputs) if isinstance(inputs, Mapping) else None
        if batch is None:  # The trainer builds its batches later, from the examples.
            return self.collator(examples)
        # An example that was packed beforehand has a list of its sequences' routes.
        requests = [request for example in examples for request in split_requests(example.get(ROUTES)) or [None]]
        routes: object
        try:
            routes = padded(self.columns, requests, batch)
        except ValueError as error:
            routes = ValueError(str(error))  # The forward pass raises it on all ranks, where this would stop only one.
        return {**inputs, ROUTES: routes}
