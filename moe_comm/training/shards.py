"""A rank's part of a layer's stacked expert tensors, and the whole that state dicts show."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from ..topology import Topology


@dataclass(frozen=True)
class ExpertShards:
    """Converts any tensor whose first dimension runs over experts: a weight, or its optimizer state."""

    topology: Topology
    num_experts: int

    @property
    def local_experts(self) -> list[int]:
        team = self.topology.experts.everyone
        count = self.num_experts // team.size
        return list(range(team.rank * count, (team.rank + 1) * count))

    def whole(self, local: Tensor) -> Tensor:
        """A DTensor of all experts, which shares `local`'s memory."""
        if isinstance(local, DTensor) or self.topology.world.group is None:
            return local
        mesh = self.topology.expert_mesh(self.topology.device.type if local.is_meta else local.device.type)
        return DTensor.from_local(local, mesh, [Replicate(), Shard(0)])

    def local(self, tensor: Tensor) -> Tensor:
        """This rank's experts, from a DTensor or a plain tensor of all of them."""
        if isinstance(tensor, DTensor):
            mesh = self.topology.expert_mesh(tensor.device_mesh.device_type)
            if tensor.device_mesh == mesh:
                return tensor.redistribute(mesh, [Replicate(), Shard(0)]).to_local()
            tensor = tensor.full_tensor()
        if tensor.dim() == 0 or len(tensor) != self.num_experts:
            return tensor
        local = self.local_experts
        return tensor[local[0] : local[-1] + 1]

    def show_whole_in_state_dicts(self, experts: nn.Module) -> None:
        """Without this, a distributed save would take the ranks' slices for copies, and keep only one."""
        experts.register_state_dict_post_hook(_show_whole)
        experts.register_load_state_dict_pre_hook(_take_local)


SHARDS_ATTRIBUTE = "_moe_comm_shards"


def shards_of(experts: nn.Module) -> ExpertShards | None:
    return vars(experts).get(SHARDS_ATTRIBUTE)


def _show_whole(experts: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
    for name, _ in experts.named_parameters(prefix.removesuffix(".")):
        state[name] = vars(experts)[SHARDS_ATTRIBUTE].whole(state[name])


def _take_local(experts: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    for name, _parameter in experts.named_parameters(prefix.removesuffix(".")):
        if name in state:
            state[name] = vars(experts)[SHARDS_ATTRIBUTE].local(state[name])
