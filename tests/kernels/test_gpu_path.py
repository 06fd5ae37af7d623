"""What the GPU path asks of the host, shown on the meta device, and the tests that need a GPU."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import FP8, assert_matches_reference, needs_cuda, needs_triton, small_layer
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import moe_comm as mc
from moe_comm.comm.groups import Group
from moe_comm.dispatch import counts
from moe_comm.kernels import gpu, torch_gemms
from moe_comm.layer.shared_expert import SharedExpertRun
from moe_comm.pricing.presets import PRESETS
from moe_comm.tools.diagnostics import streams
from moe_comm.tools.diagnostics.dry_run import fake_job, logged_step, meta_layer
from moe_comm.tools.diagnostics.fine_tuned import FineTuning
from moe_comm.tools.diagnostics.operations import OperationLog
from moe_comm.tools.diagnostics.parity import Case, Trial

pytestmark = [needs_triton, pytest.mark.slow]
DEEPSEEK = PRESETS["deepseek-v3"]


@pytest.fixture
def cluster():
    with fake_job(64) as topology:
        yield topology


@pytest.fixture
def launches():
    from compiling import recorded_launches

    with recorded_launches() as launches:
        yield launches


def big_layer(topology, dtype=torch.bfloat16, **options):
    return meta_layer(DEEPSEEK, dtype, mc.DispatchConfig(**options), topology)


STATIC_MODES = [
    {},
    {"hierarchical": False, "chunks": 1},
    {"capacity_factor": 1.25, "wire_dtype": FP8},
    {"max_rows": 1 << 17, "wire_dtype": torch.bfloat16},
]


class OneDevice(TorchDispatchMode):
    """Meta kernels often let a CPU tensor in where CUDA's would not."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        assert len({tensor.device for tensor in tensors}) <= 1, f"{operation} mixes devices"
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("options", STATIC_MODES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_static_shapes_read_nothing_on_the_host_and_never_sweep_their_padding(cluster, launches, options, dtype):
    """The meta device has no values, so any host read raises."""
    layer = big_layer(cluster, dtype, padded=True, max_tokens=4096, **options)
    x = torch.empty(4000, DEEPSEEK.hidden, dtype=dtype, device="meta", requires_grad=True)
    with OneDevice():
        (layer(x).sum() + mc.aux_loss(layer)).backward()
    assert all(tensor.grad.shape == tensor.shape for tensor in (x, *layer.parameters()))
    assert not any(arguments.get("CLEARS_PADDING") for *_, arguments in launches)
    assert not {kernel.__name__ for kernel, *_ in launches} & {"activate_kernel", "merge_kernel"}


@pytest.mark.parametrize("gemm", ["fused", "grouped_mm"])
def test_factors_and_packed_stacks_read_nothing_on_the_host_either(cluster, launches, gemm):
    config = mc.DispatchConfig(padded=True, max_tokens=4096, gemm=gemm)
    layer = meta_layer(DEEPSEEK, torch.bfloat16, config, cluster, FineTuning(16, "fp8"))
    x = torch.empty(4000, DEEPSEEK.hidden, dtype=torch.bfloat16, device="meta", requires_grad=True)
    with OneDevice():
        (layer(x).sum() + mc.aux_loss(layer)).backward()
    assert [stack.grad is not None for stack in layer.stacked() if stack is not None] == [False] * 2 + [True] * 4
    assert ("merge_kernel" in {kernel.__name__ for kernel, *_ in launches}) == (gemm == "grouped_mm")


@pytest.mark.parametrize("options", [{}, {"hierarchical": False, "capacity_factor": 1.0, "wire_dtype": FP8}])
def test_exact_sizes_take_one_read(cluster, options):
    log, _ = logged_step(big_layer(cluster, **options), 4096)
    assert [operation.kind for operation in log.operations].count("host copy") == 1


@pytest.mark.parametrize(("ranks", "shared_gemms"), [(8, 2), (64, 0)])
def test_the_device_has_work_queued_while_the_host_waits(ranks, shared_gemms):
    """Between nodes, the shared expert is better spent on hiding the first exchange."""
    with fake_job(ranks) as topology:
        names = [operation.name for operation in logged_step(big_layer(topology), 4096)[0].operations]
    before_sending = names[names.index("copy_") : names.index("all_to_all", names.index("copy_"))]
    assert before_sending.count("place_kernel") == before_sending.count("gather_kernel") == 1
    assert "mm" not in before_sending[: before_sending.index("gather_kernel")]
    assert before_sending.count("mm") >= shared_gemms
    assert ("mm" in before_sending) == (shared_gemms > 0)


@pytest.mark.parametrize("options", [{}, {"padded": True, "max_tokens": 4096}])
def test_no_floats_reach_nccl_whose_check_for_nans_would_trip_on_ids_and_padding(cluster, options):
    original = OperationLog._all_to_all
    with mock.patch.object(OperationLog, "_all_to_all", autospec=True, side_effect=original) as exchange:
        logged_step(big_layer(cluster, **options), 4096)
    dtypes = {tensor.dtype for call in exchange.call_args_list for tensor in call.args[1:3]}
    assert torch.uint8 in dtypes
    assert dtypes <= {torch.uint8, torch.int32}


def with_an_early_shared_expert(case):
    def counted(*arguments, meanwhile=None, **options):
        found = counts.exchange_counts(*arguments, **options)
        meanwhile()
        return found

    def as_on_a_gpu(self, shared_expert, graph, layout, device):
        original(self, shared_expert, graph, layout, torch.device("cuda"))

    original = SharedExpertRun.__init__
    with (
        mock.patch("moe_comm.dispatch.planner.exchange_counts", counted),
        mock.patch.object(SharedExpertRun, "__init__", as_on_a_gpu),
    ):
        assert_matches_reference(case)


@pytest.mark.parametrize("frozen", [(), ("experts",), ("x", "router"), ("x", "router", "experts")])
def test_running_the_shared_expert_during_that_wait_changes_no_result(two_ranks, frozen):
    two_ranks.run(with_an_early_shared_expert, Case(mc.DispatchConfig(chunks=2), tokens=(9, 0), frozen=frozen))


@pytest.mark.parametrize(("ranks", "leaves_room"), [(8, False), (64, True)])
def test_only_grouped_mm_leaves_sms_free_and_only_beside_an_exchange_between_nodes(launches, ranks, leaves_room):
    with fake_job(ranks) as topology:
        logged_step(big_layer(topology, gemm="fused"), 4096)
        with mock.patch.object(torch_gemms, "sm_carveout", wraps=torch_gemms.sm_carveout) as carveout:
            logged_step(big_layer(topology, gemm="grouped_mm"), 4096)
    grids = {programs for _, programs, arguments in launches if programs and "BLOCK_K" in arguments}
    assert min(grids) > 2 * gpu.ASSUMED_GPU.sms
    assert carveout.called == leaves_room


@pytest.mark.parametrize(("dtype", "wire_dtype"), [(torch.bfloat16, FP8), (torch.float32, torch.bfloat16)])
def test_received_rows_are_decoded_once_in_a_pass_and_never_by_a_gemm(launches, dtype, wire_dtype):
    with fake_job(8) as topology:
        layer = big_layer(topology, dtype, gemm="fused", chunks=2, wire_dtype=wire_dtype)
        logged_step(layer, 4096)
    gathered = [
        arguments.get("receiveds") or [arguments.get("received")]
        for *_, arguments in launches
        if "BLOCK_K" in arguments
    ]
    assert {rows.dtype for chunks in gathered for rows in chunks if rows is not None} == {dtype}
    # Each chunk decodes its tokens in both passes, and its gradients.
    assert [kernel.__name__ for kernel, *_ in launches].count("decode_kernel") == 2 * 3


@pytest.mark.parametrize(
    ("backends", "device", "counts", "splits"),
    [
        ("cuda:nccl", torch.device("cuda", 0), [3, 3], True),
        ("cuda:nccl", torch.device("cuda", 0), [3, 4], False),
        ("cuda:nccl", None, [3, 3], False),
        ("cpu:gloo,cuda:nccl", torch.device("cuda", 0), [3, 3], False),
    ],
)
def test_one_split_makes_all_groups_of_a_partition(backends, device, counts, splits):
    group = Group((2, 3), 0, ((0, 1), (2, 3)), "replicas")
    with (
        fake_job(4),
        mock.patch.object(dist, "get_backend_config", return_value=backends),
        mock.patch.object(dist.ProcessGroup, "bound_device_id", device),
        mock.patch.object(Group, "gather_objects", return_value=counts),
        mock.patch.object(dist, "split_group", autospec=True) as split,
        mock.patch.object(dist, "new_subgroups_by_enumeration", return_value=(mock.Mock(), [])),
    ):
        assert (group.process_group is split.return_value) == splits
    assert [call.kwargs["split_ranks"] for call in split.call_args_list] == [[[0, 1], [2, 3]]] * splits


def test_token_groups_have_high_priority():
    made = []

    def make(*arguments, pg_options, **settings):
        made.append((settings["group_desc"], pg_options and pg_options.is_high_priority_stream))
        return original(*arguments, **settings)

    original, nccl = dist.new_subgroups_by_enumeration, mock.Mock(Options=mock.Mock)
    with (
        fake_job(16),
        mock.patch.object(dist, "ProcessGroupNCCL", nccl, create=True),
        mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"),
        mock.patch.object(dist, "new_subgroups_by_enumeration", make),
    ):
        mc.Topology(expert_parallel=4, ranks_per_node=8)
    assert {(name.startswith("moe_comm.experts"), is_high) for name, is_high in made} == {(True, True), (False, None)}


@pytest.mark.skipif(torch.version.cuda is None, reason="a CPU build of torch cannot index fake CUDA tensors")
@pytest.mark.parametrize("options", STATIC_MODES)
def test_the_forward_pass_on_fake_cuda_tensors(cluster, launches, options):
    layer = big_layer(cluster, padded=True, max_tokens=4096, **options)
    state = {**dict(layer.named_parameters()), **dict(layer.named_buffers())}
    with (
        FakeTensorMode(),
        torch.no_grad(),
        mock.patch.object(gpu, "_properties", return_value=gpu.ASSUMED_GPU),
        mock.patch("torch.cuda.is_current_stream_capturing", return_value=False),
    ):
        state = {name: torch.empty(t.shape, dtype=t.dtype, device="cuda") for name, t in state.items()}
        x = torch.empty(4000, DEEPSEEK.hidden, dtype=torch.bfloat16, device="cuda")
        y = torch.func.functional_call(layer, state, (x,))
    assert (y.shape, y.device.type) == (x.shape, "cuda")
    assert launches


def saved_bytes(layer, x):
    kept = {}
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: kept.setdefault(id(t.untyped_storage()), t.untyped_storage()) and None, lambda t: t
    ):
        layer(x.requires_grad_())
    return sum(storage.nbytes() for storage in kept.values())


def test_backward_keeps_no_more_with_grouped_products_than_on_a_cpu():
    cpu, meta = (
        saved_bytes(small_layer(kernels=kernels).to(device).bfloat16(), torch.ones(50, 16).to(device).bfloat16())
        for kernels, device in ((None, "cpu"), ("triton", "meta"))
    )
    assert meta <= cpu


STATIC = Case(mc.DispatchConfig(padded=True, max_tokens=32, chunks=2), dtype=torch.bfloat16)


@needs_cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("collapsed", [False, True])
def test_on_cuda_the_layer_equals_the_reference(dtype, collapsed):
    case = Case(tokens=(300,), hidden=192, ffn=136, dtype=dtype, collapsed=collapsed)
    assert max(Trial(case, mc.Topology()).errors().values()) <= case.tolerance


@needs_cuda
def test_on_cuda_static_shapes_never_synchronise():
    assert streams.count_host_syncs(Trial(STATIC, mc.Topology())) == 0


@needs_cuda
def test_on_cuda_a_graph_replays_exactly():
    assert streams.graph_replays_exactly(Trial(STATIC, mc.Topology()))
