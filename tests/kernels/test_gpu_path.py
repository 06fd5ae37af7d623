"""What can be proved about the CUDA path without a GPU, and the tests that need one."""

import importlib
import os
import re
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import FP8, assert_matches_reference, needs_cuda, needs_interpreter, needs_triton, small_layer
from torch._subclasses import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import moe_comm as mc
from moe_comm.dispatch import counts
from moe_comm.experts import gemm
from moe_comm.testing import streams
from moe_comm.testing.parity import Case, Trial

pytestmark = [needs_triton, pytest.mark.slow]
HIDDEN, FFN, EXPERTS, TOP_K, RANKS = 7168, 2048, 256, 8, 64  # DeepSeek-V3


def in_a_new_process(function):
    """Triton chooses between interpreting and compiling when it is imported, and the fake group is global."""
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    code = f"import sys; sys.path.append('..'); import test_gpu_path; test_gpu_path.{function.__name__}()"
    run = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parent, env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr[-5000:]


def fake_cluster():
    dist.init_process_group("fake", rank=11, world_size=RANKS, store=FakeStore())
    return mc.Topology(ranks_per_node=8)


def big_layer(topology, dtype, *, hidden=HIDDEN, ffn=FFN, experts=None, **options):
    with torch.device("meta"):
        router = mc.TopKRouter(
            hidden, EXPERTS, TOP_K, score="sigmoid", groups=8, top_groups=4, bias_update_rate=1e-3, balance_loss=1e-4
        )
        stack = mc.Experts(hidden, ffn, EXPERTS, **(experts or {}))
        layer = mc.MoE(router, stack, mc.GatedMLP(hidden, ffn), mc.DispatchConfig(**options)).to(dtype)
    return mc.parallelize(layer, topology, data_parallel=None)


def both_passes(layer, tokens):
    weight = layer.experts.down_proj
    x = weight.new_empty(tokens, weight.shape[1]).requires_grad_()
    (layer(x).sum() + mc.aux_loss(layer)).backward()
    assert x.grad.shape == x.shape
    assert all(parameter.grad.shape == parameter.shape for parameter in layer.parameters())


@contextmanager
def recorded_launches():
    launches = []
    modules = [f"moe_comm.kernels.triton_kernels.{name}" for name in ("planning", "rows", "activation", "gemm")]
    with ExitStack() as patches:
        for module in map(importlib.import_module, modules):

            def record(kernel, programs, *arguments, launch=module.launch, **constants):
                launches.append((kernel, arguments, constants))
                launch(kernel, programs, *arguments, **constants)

            patches.enter_context(mock.patch.object(module, "launch", record))
        yield launches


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


def padded_on_meta():
    """The meta device has no values, so any host read raises."""
    topology = fake_cluster()
    for options in STATIC_MODES:
        for dtype in (torch.bfloat16, torch.float16):
            layer = big_layer(topology, dtype, padded=True, max_tokens=4096, kernels="triton", **options)
            with recorded_launches() as launches, OneDevice():
                both_passes(layer, 4000)
            names = {kernel.__name__ for kernel, *_ in launches}
            assert ("weight_gradient_kernel" in names) == (dtype != torch.bfloat16)  # bf16 goes to grouped_mm.
    layer = big_layer(topology, torch.bfloat16, padded=True, max_tokens=64, kernels="torch", wire_dtype=FP8)
    with OneDevice():
        both_passes(layer, 64)


def test_padded_mode_at_deepseek_size_on_64_ranks_reads_nothing_on_the_host():
    in_a_new_process(padded_on_meta)


@contextmanager
def made_up_counts(rows):
    """Answers the one read of variable-size mode, as if every split of every slice had `rows` rows."""
    with mock.patch.object(counts, "_to_device", wraps=counts._to_device) as upload:

        def answer(table):
            header = upload.call_args.args[0]
            values = np.full(table.shape, rows, dtype=np.int32)
            values[:, :, : len(header) + 2] = (*header, 0, EXPERTS - 1)
            return values

        with mock.patch.object(counts, "_to_host", side_effect=answer) as download:
            yield download


def variable_on_meta():
    topology = fake_cluster()
    for options in ({}, {"hierarchical": False, "capacity_factor": 1.0, "wire_dtype": FP8}):
        layer = big_layer(topology, torch.bfloat16, kernels="triton", **options)
        with made_up_counts(120) as download, OneDevice():
            both_passes(layer, 4096)
        assert download.call_count == 1


def test_variable_size_mode_at_deepseek_size_on_64_ranks_reads_the_device_once():
    in_a_new_process(variable_on_meta)


def on_fake_cuda():
    topology = fake_cluster()
    for options in STATIC_MODES:
        layer = big_layer(topology, torch.bfloat16, padded=True, max_tokens=4096, **options)
        state = {**dict(layer.named_parameters()), **dict(layer.named_buffers())}
        with (
            FakeTensorMode(),
            torch.no_grad(),
            recorded_launches() as launches,
            mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        ):
            state = {name: torch.empty(t.shape, dtype=t.dtype, device="cuda") for name, t in state.items()}
            x = torch.empty(4000, HIDDEN, dtype=torch.bfloat16, device="cuda")
            y = torch.func.functional_call(layer, state, (x,))
        assert (y.shape, y.device.type) == (x.shape, "cuda")
        assert launches  # Triton is the default.


@pytest.mark.skipif(torch.version.cuda is None, reason="a CPU build of torch cannot index fake CUDA tensors")
def test_the_forward_pass_on_fake_cuda_tensors():
    in_a_new_process(on_fake_cuda)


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
    assert meta == cpu


def through_grouped_mm(case):
    """`grouped_mm` has a CPU loop behind the same checks of strides and offsets that CUDA's kernel has."""
    with (
        mock.patch.object(gemm, "_has_native_kernel", return_value=True),
        mock.patch("torch.nn.functional.grouped_mm", wraps=torch.nn.functional.grouped_mm) as native,
    ):
        assert_matches_reference(case)
    return native.call_count


@needs_interpreter
@pytest.mark.parametrize(("hidden", "ffn", "calls"), [(16, 8, 12), (16, 12, 6), (6, 10, 0)])
def test_products_go_to_grouped_mm_only_where_it_has_a_kernel(two_ranks, hidden, ffn, calls):
    config = mc.DispatchConfig(kernels="triton", chunks=2, padded=True)
    case = Case(config, tokens=(9,), hidden=hidden, ffn=ffn, dtype=torch.bfloat16, bias=True, collapsed=True)
    assert two_ranks.run(through_grouped_mm, case) == [calls] * 2


def specialisations(launches, capability):
    """What Triton would compile for these launches, by its own rules, without repeats."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import create_function_from_signature

    target = GPUTarget("cuda", capability, 32)
    backend, found = make_backend(target), {}
    for kernel, arguments, constants in launches:
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        bound, specialisation, options = bind(*arguments, **constants)
        options, signature, constexprs, attributes = kernel._pack_args(
            backend, constants, bound, specialisation, options
        )
        source = ASTSource(kernel, signature, constexprs, attributes)
        found[kernel.__name__, str(specialisation)] = source, target, vars(options)
    return found


def compile_everything():
    import triton

    topology, static = fake_cluster(), {"padded": True, "max_tokens": 512, "kernels": "triton"}
    with recorded_launches() as wide, mock.patch.object(gemm, "_has_native_kernel", return_value=False):
        both_passes(big_layer(topology, torch.bfloat16, wire_dtype=FP8, **static), 500)
    with recorded_launches() as odd:
        for dtype, activation in ((torch.float32, "geglu"), (torch.float16, "relu"), (torch.float16, "gelu_tanh")):
            experts = {"activation": activation, "bias": dtype == torch.float32}
            both_passes(big_layer(topology, dtype, hidden=6, ffn=10, experts=experts, chunks=2, **static), 500)
    for capability in (80, 90, 100):
        aligned = specialisations(wide, capability)
        assert len({name for name, _ in aligned}) == 8
        for key, (source, target, options) in {**specialisations(odd, capability), **aligned}.items():
            if key not in aligned and key[0] in ("count_kernel", "place_kernel"):
                continue  # These do not depend on the dtype or the hidden size.
            binary = triton.compile(source, target=target, options=options)
            assert binary.asm["cubin"]
            assert binary.metadata.shared <= 99 * 1024  # What the smallest of these GPUs' relatives have.
            assert not re.search(r"(atom|red)\.\S*add\S*\.b?f(16|32)", binary.asm["ptx"])
            if key in aligned and key[0] not in ("count_kernel", "place_kernel"):
                assert re.search(r"ld\.global\S*\.v4\.b32|cp\.async\.cg", binary.asm["ptx"]), key


def test_every_kernel_compiles_for_sm80_sm90_and_sm100_with_wide_loads():
    in_a_new_process(compile_everything)


def changing_token_counts():
    layer, seen = big_layer(fake_cluster(), torch.float16, kernels="triton", wire_dtype=FP8, chunks=2), []
    for tokens, rows in ((4096, 128), (4001, 97), (17, 1), (1, 3)):
        with recorded_launches() as launches, made_up_counts(rows):
            both_passes(layer, tokens)
        seen.append(set(specialisations(launches, 90)))
    assert all(later <= seen[0] for later in seen), set.union(*seen) - seen[0]


def test_a_new_token_count_compiles_nothing():
    in_a_new_process(changing_token_counts)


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


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs two GPUs")
def test_on_nccl_every_check_passes():
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "gpu"]
    assert subprocess.run([*command, "-m", "moe_comm", "check"]).returncode == 0
