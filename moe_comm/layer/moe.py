"""The Mixture-of-Experts layer."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .._compat.modules import runs_only_forward_of
from ..dispatch.config import DispatchConfig
from ..experts.modules import Experts
from ..experts.weights import ExpertWeights
from ..kernels import Activation
from ..routing.base import LinearRouter, check_tokens
from ..routing.routing import Routing
from ..routing.top_k import TopKRouter
from . import compiled
from .base import ChooseRoutes, ExpertLayer
from .forward import forward
from .model_calls import expect_router_loss
from .router_hooks import steer_router, watch_router


class MoE(ExpertLayer):
    """A Mixture-of-Experts layer: it sums the weighted results of each token's experts, and of a shared expert.

    The layer works as it is in a single process. `parallelize` spreads its experts over the ranks.

    Args:
        router: Any module that is called as `router(x, mask=None)` and returns a `Routing`.
        experts: `Experts`, or a list with a module for each expert that maps `[rows, hidden]` to `[rows, hidden]`.
        shared_expert: Any module that keeps the shape of `x`. It runs on every token while the tokens travel to the
            routed experts.
        dispatch: The dispatch options, as a `DispatchConfig`.
        to_latent, from_latent: Modules, such as `nn.Linear`, for latent experts. The first projects tokens down to the
            experts' width before they travel, and the second projects the weighted sum back up. The router and the
            shared expert see `x` itself.

    Raises:
        TypeError: If `experts` or `dispatch` has the wrong type, or `experts` overrides `Experts.forward`.
        ValueError: If the router and the experts differ in `num_experts` or `hidden_size`, if a list of modules is
            combined with `rebalance=True`, or if only one of the two latent projections is given.
    """

    experts: Experts | nn.ModuleList

    def __init__(
        self,
        router: nn.Module,
        experts: Experts | nn.ModuleList | Sequence[nn.Module],
        shared_expert: nn.Module | None = None,
        dispatch: DispatchConfig = DispatchConfig(),
        *,
        to_latent: nn.Module | None = None,
        from_latent: nn.Module | None = None,
    ) -> None:
        if isinstance(experts, list | tuple):
            experts = nn.ModuleList(experts)
        if isinstance(experts, Experts):
            _refuse_other_forward(experts)
            super().__init__(experts.num_experts, experts.hidden_size, dispatch)
        elif isinstance(experts, nn.ModuleList) and len(experts) > 0:
            super().__init__(len(experts), None, dispatch)
        else:
            raise TypeError(f"experts must be a moe_comm.Experts or a list of modules, not {experts!r}")
        self.router = router
        self.experts = experts
        self.shared_expert = shared_expert
        if not self.store.gives_stacks:
            _refuse_options_for_stacks(dispatch)
        is_latent = to_latent is not None or from_latent is not None
        if is_latent and not (isinstance(to_latent, nn.Module) and isinstance(from_latent, nn.Module)):
            raise ValueError("latent experts need two modules, to_latent and from_latent")
        self.to_latent = to_latent
        self.from_latent = from_latent
        if not isinstance(router, LinearRouter) or router.has_loss:
            expect_router_loss(self)
        if isinstance(router, TopKRouter):
            router.kernels = dispatch.kernels
        self._check_router_has_same("num_experts")
        if not is_latent:
            self._check_router_has_same("hidden_size", remedy=": for latent experts, give to_latent and from_latent")

    def _check_router_has_same(self, field: str, remedy: str = "") -> None:
        of_experts, of_router = getattr(self, field), getattr(self.router, field, None)
        if of_experts is not None and of_router is not None and of_experts != of_router:
            raise ValueError(f"{field} is {of_router} in the router but {of_experts} in the experts{remedy}")

    def forward(self, x: Tensor, *, mask: Tensor | None = None, routing: Routing | None = None) -> Tensor:
        """Applies the layer. Every rank of the expert-parallel group must run both passes, even with no tokens.

        Args:
            x: The tokens, `[..., hidden]`, in the experts' dtype unless autocast is on. Ranks may have different
                numbers of tokens.
            mask: A bool tensor `[...]` that is true for real tokens. The others are not sent, and their routed output
                is 0.
            routing: A `Routing` to use in place of the router's result.

        Returns:
            A tensor `[..., hidden]`, which you may change in place. It has first derivatives, in reverse mode.

        Raises:
            ValueError: On every rank, if any rank has wrong shapes, dtypes or expert ids, or if the ranks are out of
                step, or if any has more than `max_tokens` tokens.
            RuntimeError: For a second or forward-mode derivative, or under a transform of `torch.func`.
            torch.distributed.DistError: If a rank has died, or did not arrive in time.
        """
        is_compiling = torch.compiler.is_compiling()
        run = compiled.forward if is_compiling and self.compiles_whole() else forward
        router = self._route_uncompiled if is_compiling and self.has_route_hooks() else self.router
        return run(
            self,
            x,
            mask,
            router=lambda: router(x, mask=mask) if routing is None else routing,
            shared=lambda: None if self.shared_expert is None else self.shared_expert(x),
            instead_of_router=self._route_nothing if routing is None else None,
            # A hook or a subclass may edit the choice in ways that leave no trace on its tensors.
            is_distinct=routing is None and not is_compiling and runs_only_forward_of(self.router, TopKRouter),
        )

    @torch.compiler.disable
    def _route_uncompiled(self, x: Tensor, mask: Tensor | None) -> Routing:
        return self.router(x, mask=mask)

    def before_dispatch(self, x: Tensor, mask: Tensor | None) -> Tensor:
        if self.to_latent is None:
            return x
        check_tokens(x, mask, getattr(self.router, "hidden_size", None))
        latent = self.to_latent(_without_padding(x, mask))  # A NaN in padding must not reach the weight's gradient.
        if latent.shape[:-1] != x.shape[:-1] or self.hidden_size not in (None, latent.shape[-1]):
            raise ValueError(
                f"to_latent must turn {list(x.shape)} into rows of the experts' hidden_size={self.hidden_size}, "
                f"but gave {list(latent.shape)}"
            )
        return latent

    def after_combine(self, out: Tensor, mask: Tensor | None) -> Tensor:
        return out if self.from_latent is None else _without_padding(self.from_latent(out), mask)

    @property
    def has_builtin_router(self) -> bool:  # type: ignore[override]
        return isinstance(self.router, LinearRouter)

    def shared_with_recomputation(self) -> str | None:
        if isinstance(self.router, LinearRouter) and self.router.load_is_global:
            return "the loads of the global batch"
        return super().shared_with_recomputation()

    def watch_routes(self, model: nn.Module, note: Callable[[Tensor], None]) -> list[RemovableHandle]:
        return watch_router(self.router, note)

    def steer_routes(self, model: nn.Module, choose: ChooseRoutes) -> list[RemovableHandle]:
        return steer_router(self.router, choose, self.dispatch.kernels)

    def router_sizes(self, model: nn.Module) -> tuple[int, int | None]:
        return self.num_experts, getattr(self.router, "top_k", None)

    def _route_nothing(self) -> None:
        """Makes the router's collectives for a call that is too faulty to route, since other ranks wait in them."""
        router = self.router
        if isinstance(router, LinearRouter) and (router.load_is_global or router.joins_sequences):
            router(router.load.new_empty(0, router.hidden_size, dtype=router.weight.dtype))

    def stacked(self) -> ExpertWeights:
        experts = self.experts
        if type(experts).forward is not Experts.forward or "forward" in experts.__dict__:
            _refuse_other_forward(experts)  # It was replaced after the layer was built.
        return experts.weights()  # type: ignore[operator]

    def activation(self) -> Activation:
        return self.experts.kernel_activation()  # type: ignore[operator]


def _refuse_options_for_stacks(dispatch: DispatchConfig) -> None:
    if dispatch.rebalance:
        raise ValueError(
            "rebalance=True lends stacked weights, and a module cannot be run on another rank: "
            "use moe_comm.Experts, or leave rebalance out"
        )
    if not isinstance(dispatch.gemm, str | None):
        raise ValueError(
            f"gemm={type(dispatch.gemm).__name__}() multiplies stacked weights, but modules do their own "
            "products: use moe_comm.Experts, or leave gemm out"
        )


def _refuse_other_forward(experts: nn.Module) -> None:
    if hasattr(experts, "base_layer"):
        raise TypeError(
            "PEFT's target_parameters cannot adapt moe_comm.Experts: write the model with moe_comm.hf.save_pretrained "
            "or export, load that with moe_comm.hf.from_pretrained, and add the adapters to it"
        )
    if type(experts).forward is not Experts.forward or "forward" in vars(experts):
        raise TypeError(
            f"the experts, of class {type(experts).__name__}, have a forward of their own, which MoE would not call, "
            "since it runs the GEMMs of moe_comm.Experts itself: give MoE a list with a module for each expert, or "
            "your own matrix products as DispatchConfig(gemm=...)"
        )


def _without_padding(rows: Tensor, mask: Tensor | None) -> Tensor:
    return rows if mask is None else rows.masked_fill(~mask[..., None], 0)
