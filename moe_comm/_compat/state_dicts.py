"""What torch's `set_model_state_dict` does to a module before it calls `load_state_dict`."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .lookup import require

#: Torch's functions for state dicts call a module's method of this name before they touch its parameters.
_METHOD = "_fqn_modifiers"


class TorchLoads:
    """Tells the tensors that `set_model_state_dict` hands to a module from those that a user does.

    That function cuts whole tensors as the parameters are cut, and may write them into the parameters themselves. It
    also hands over each parameter for which it has no values.
    """

    def __init__(self, module: nn.Module, passes: Callable[[], int]) -> None:
        """`passes` counts the module's forward passes, none of which can lie inside a load."""
        self._module = module
        self._passes = passes
        self._own_method: Callable[[], dict[str, str]] = getattr(module, _METHOD, dict)
        self._asked_at: int | None = None
        self._versions: dict[Tensor, int] = {}
        vars(module)[_METHOD] = self

    @staticmethod
    def of(module: nn.Module) -> "TorchLoads | None":
        found = vars(module).get(_METHOD)
        return found if isinstance(found, TorchLoads) else None

    def __call__(self) -> dict[str, str]:
        self._asked_at = self._passes()
        self._versions = {each: _version(each) for each in self._module.parameters() if isinstance(each, DTensor)}
        return self._own_method()

    def is_under_way(self) -> bool:
        return self._asked_at == self._passes()

    def has_written(self, parameter: Tensor) -> bool:
        return self.is_under_way() and parameter in self._versions and self._versions[parameter] != _version(parameter)

    def end(self) -> None:
        self._asked_at, self._versions = None, {}


def _version(parameter: Tensor) -> int:
    require("torch", parameter, "_local_tensor")
    shard = parameter._local_tensor  # type: ignore[attr-defined]
    require("torch", shard, "_version")
    return shard._version
