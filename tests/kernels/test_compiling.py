"""Every kernel compiles for each GPU within its means, and only once."""

import itertools
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import FP8, THOROUGH, needs_triton, thorough

import moe_comm as mc
from moe_comm.experts.modules import GPT_OSS
from moe_comm.kernels import Activation
from moe_comm.kernels.packing import FORMATS
from moe_comm.kernels.quantising import usual_packing
from moe_comm.pricing.presets import PRESETS, Shape
from moe_comm.tools.diagnostics.dry_run import fake_job, logged_step, meta_layer
from moe_comm.tools.diagnostics.fine_tuned import FineTuning

pytestmark = [needs_triton, pytest.mark.slow]
HERE = Path(__file__).parent
#: By architecture, the most instructions and barriers in one iteration of a 16-bit GEMM's main loop. Triton 3.9 takes
#: about 25 instructions and up to two barriers more than 3.7, and the budgets allow for that.
GEMM_LOOP = {80: (200, 3), 89: (160, 3), 90: (165, 4), 100: (180, 5), 120: (160, 4)}
WEIGHT_GRADIENT_LOOP = {80: (400, 3), 89: (200, 3), 90: (320, 2), 100: (240, 3), 120: (170, 3)}


def in_a_new_process(function, *arguments):
    """Triton chooses between interpreting and compiling when it is imported."""
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    paths = [str(HERE), str(HERE.parent)]
    code = f"import sys; sys.path += {paths}; import test_compiling; test_compiling.{function.__name__}(*{arguments})"
    run = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-5000:]


def odd_step(topology, dtype, activation):
    with torch.device("meta"):
        experts = mc.Experts(6, 10, 8, activation=activation, bias=dtype == torch.float32)
        layer = mc.MoE(mc.TopKRouter(6, 8, 2, z_loss=0.1), experts, dispatch=mc.DispatchConfig(kernels="triton")).to(
            dtype
        )
    logged_step(mc.parallelize(layer, topology, data_parallel=None), 500)


def clamped_step(topology):
    """gpt-oss's experts, as transformers lays them out, behind DeepSeek-V4's score."""
    for gemm in ("fused", "grouped_mm"):
        with torch.device("meta"):
            experts = mc.Experts(2880, 2880, 128, bias=gemm == "fused")
            router = mc.TopKRouter(2880, 128, 4, score="sqrtsoftplus", balance_loss=0.1)
            layer = mc.MoE(router, experts, dispatch=mc.DispatchConfig(kernels="triton", gemm=gemm)).bfloat16()
        with mock.patch.object(
            layer, "activation", return_value=Activation("silu", True, GPT_OSS._replace(interleaved=True))
        ):
            logged_step(mc.parallelize(layer, topology, data_parallel=None), 4096)


def check_main_loop(code, arguments, architecture):
    from machine_code import count

    loop, is_weight_gradient = code.main_loop(), "KIND" not in arguments
    instructions, barriers = (WEIGHT_GRADIENT_LOOP if is_weight_gradient else GEMM_LOOP)[architecture]
    assert len(loop) <= instructions
    assert count(loop, "BAR") <= barriers
    # Without tensor cores that read shared memory, the weight gradient fetches its gathered rows into registers.
    if architecture in (90, 100) or not is_weight_gradient:
        assert count(loop, "STS") == 0, "an operand passes through registers on its way to shared memory"
    if not is_weight_gradient and arguments["BLOCK_M"] == 128:
        assert (count(loop, "UTMALDG") > 0) == (architecture >= 90)
    if is_weight_gradient and arguments["total"] is None:
        assert count(code.instructions, "BAR") <= (12 if architecture == 90 else 24), "the epilogue has grown"


def compile_everything(architecture):
    from compiling import SHARED_KB, compiled, recorded_launches, specialisations
    from machine_code import MachineCode

    from moe_comm.kernels.triton_kernels import routing
    from moe_comm.tools.diagnostics.operations import _KERNELS

    # Each unusual dtype is compiled for some of the GPUs.
    odd = {80: (torch.float32, "geglu"), 89: (torch.float16, "relu"), 90: (torch.float16, "gelu_tanh")}
    with fake_job(16) as topology, recorded_launches(architecture) as wide:
        for options in ({"gemm": "fused"}, {"gemm": "fused", "wire_dtype": FP8}, {"gemm": "grouped_mm"}):
            config = mc.DispatchConfig(**options)
            logged_step(meta_layer(PRESETS["deepseek-v3"], torch.bfloat16, config, topology), 4096)
        if THOROUGH or architecture == 90:
            clamped_step(topology)
        # Only a user's own routing can name an expert twice.
        routing.distinct(torch.empty(64, 8, dtype=torch.int64, device="meta"), torch.empty(64, 8, device="meta"), None)
    with fake_job(2) as topology, recorded_launches(architecture) as narrow:
        if architecture in odd and (THOROUGH or architecture == 80):
            odd_step(topology, *odd[architecture])

    aligned = specialisations(wide, architecture)
    if architecture == 90:
        assert {name for name, *_ in aligned} == set(_KERNELS) - {"decode_weights_kernel"}
    variants = specialisations(narrow, architecture) | aligned
    if not THOROUGH and architecture != 90:
        # Only the GEMMs have tiles for each GPU. Of the others, take one variant with FP8 operands and one without.
        kinds = {key if "BLOCK_K" in variants[key][-1] else (key[0], "fp8" in key[1]): key for key in variants}
        variants = {key: variants[key] for key in kinds.values()}
    for key, (source, target, options, arguments) in variants.items():
        (binary, _, spilled), is_gemm = compiled(source, target, options), "BLOCK_K" in arguments
        assert binary.metadata.shared <= SHARED_KB[architecture] * 1024, key
        assert spilled == 0, (spilled, key)
        assert not re.search(r"(atom|red)\.\S*add\S*\.b?f(16|32)", binary.asm["ptx"])
        if key in aligned and (is_gemm or key[0].startswith(("gather", "merge", "activate"))):
            assert re.search(r"ld\.global\S*\.v4\.b32|cp\.async\.cg", binary.asm["ptx"]), key
        if key in aligned and is_gemm:
            assert "mma" in binary.asm["ptx"], key
            code = MachineCode.of(binary)
            assert code.races() == [], key
            if arguments["N"] > 1 and arguments.get("M") != 1:  # A bias has a single column.
                check_main_loop(code, arguments, architecture)


@pytest.mark.parametrize("architecture", [80, *thorough(89), 90, 100, 120])
def test_every_kernel_fits_shared_memory_and_registers_and_has_wide_loads(architecture):
    in_a_new_process(compile_everything, architecture)


def compile_fine_tuning(architecture, rank, gemm):
    """gpt-oss's activation and biases leave the fewest registers for LoRA's term."""
    from compiling import SHARED_KB, compiled, recorded_launches, specialisations
    from machine_code import MachineCode

    activation = Activation("silu", True, GPT_OSS._replace(interleaved=True))
    with fake_job(8) as topology, recorded_launches(architecture) as launches:
        config, fine_tuning = mc.DispatchConfig(gemm=gemm), FineTuning(rank, "mxfp4")
        layer = meta_layer(Shape(0, 2880, 2880, 128, 4), torch.bfloat16, config, topology, fine_tuning)
        if gemm == "fused":
            for name, width in {"gate_up_proj_bias": 5760, "down_proj_bias": 2880}.items():
                bias = torch.empty(16, width, dtype=torch.bfloat16, device="meta")
                setattr(layer.experts, name, torch.nn.Parameter(bias, requires_grad=False))
        with mock.patch.object(layer, "activation", return_value=activation):
            logged_step(layer, 4096)
    # A launch without programs compiles for another size of batch.
    products = [launch for launch in launches if "BLOCK_K" in launch[2] and (launch[1] or THOROUGH)]
    for key, (source, target, options, arguments) in specialisations(products, architecture).items():
        binary, _, spilled = compiled(source, target, options)
        assert binary.metadata.shared <= SHARED_KB[architecture] * 1024, key
        assert spilled == 0, (spilled, key)
        assert re.search(r"ld\.global\S*\.v4\.b32|cp\.async\.cg", binary.asm["ptx"]), key
        code = MachineCode.of(binary)
        assert not any(map(code.races, code.product_loops())), key
        # A larger rank has a loop of its own, which would be taken for the main one.
        if arguments.get("RANK") and arguments["RANK"] <= arguments["BLOCK_RANK"]:
            check_main_loop(code, arguments, architecture)


@pytest.mark.parametrize(
    ("architecture", "rank", "gemm"),
    [
        (90, 16, "fused"),
        *thorough(
            (80, 4, "fused"), (90, 260, "fused"), (90, 16, "grouped_mm"), (100, 64, "fused"), (120, 256, "fused")
        ),
    ],
)
def test_loras_term_fits_beside_the_main_loop_and_leaves_it_alone(architecture, rank, gemm):
    in_a_new_process(compile_fine_tuning, architecture, rank, gemm)


def compile_decoding(architectures):
    from compiling import compiled, recorded_launches, specialisations
    from machine_code import MachineCode, count

    from moe_comm.kernels.triton_kernels import decode

    for architecture, format in itertools.product(architectures, FORMATS):
        packing = usual_packing(format, 4096, 7168, parts=2)
        with torch.device("meta"), recorded_launches(architecture) as launches:
            packed, offsets = torch.empty(8, packing.nbytes, dtype=torch.uint8), torch.empty(8, dtype=torch.int32)
            decode(packed, packing, torch.empty(8, 4096, 7168, dtype=torch.bfloat16), offsets)
        ((source, target, options, arguments),) = specialisations(launches, architecture).values()
        binary, _, spilled = compiled(source, target, options)
        loop = max(MachineCode.of(binary).loops, key=len)
        values = arguments["RUN"] * arguments["RUNS"] // (32 * options["num_warps"])  # of one thread
        assert spilled == 0
        assert count(loop, "STG") == count(loop, "STG.E.128") == values // 8, (architecture, format)
        assert count(loop, "LDG.E.64" if format == "nvfp4" else "LDG.E.128") > 0, (architecture, format)
        # An H100 can issue about 25 instructions in the time that its memory takes for a value.
        assert len(loop) <= 14 * values, (architecture, format, len(loop))


def test_decoding_has_wide_loads_and_stores_and_few_instructions_even_on_an_a100():
    in_a_new_process(compile_decoding, (80, *thorough(89, 90, 100, 120)))


def look_for_races():
    import triton
    from compiling import compiled, recorded_launches, specialisations
    from machine_code import MachineCode

    def machine_code(launches):
        return [MachineCode.of(compiled(*variant[:3])[0]) for variant in specialisations(launches).values()]

    def gemms(dtype, wire_dtype):
        config = mc.DispatchConfig(gemm="fused", wire_dtype=wire_dtype)
        with fake_job(2) as topology, recorded_launches() as launches:
            logged_step(meta_layer(Shape(0, 512, 256, 4, 2), dtype, config, topology), 512)
        return [launch for launch in launches if launch[1] and "BLOCK_K" in launch[2]]

    # In fp32, the left operand always passes through registers.
    for precision in ("ieee", "tf32"):
        torch.backends.cuda.matmul.fp32_precision = precision
        launches = gemms(torch.float32, FP8)
        for code in machine_code([launches[0], *launches[-2:]]):
            assert code.races() == [], precision

    # The fault is planted by handing the kernel rows that are still in FP8.
    kernel, programs, arguments = gemms(torch.bfloat16, FP8)[0]
    encoded = {"received": torch.empty(0, dtype=torch.uint8, device="meta"), "RECEIVED_STRIDE": 528, "BLOCK_N": 128}
    (code,) = machine_code([(kernel, programs, arguments | encoded | {"descriptor": None})])
    if triton.__version__.startswith(("3.6.", "3.7.")):
        assert code.races()
    # Triton 3.9 has mended that fault, so another is planted by taking the waits out of the loop.
    loop = code.main_loop()
    loop[:] = [step for step in loop if not step.name.startswith("WARPGROUP.DEPBAR")]
    assert code.races()


def test_no_register_is_overwritten_while_a_product_reads_it_and_a_planted_race_is_found():
    in_a_new_process(look_for_races)


def changing_token_counts():
    from compiling import recorded_launches, specialisations

    cases = [
        (1, 2, {}),
        (8, 2, {"gemm": "grouped_mm"}),
        (8, 6, {"wire_dtype": FP8, "chunks": 3}),
        (16, 6, {}),
        (16, 8, {"capacity_factor": 1.25, "hierarchical": False}),
        (16, 2, {"padded": True, "max_tokens": 16384}),
    ]
    trained = [(*case, None) for case in cases] + [(8, 2, {}, FineTuning(8, "int4"))]
    for ranks, top_k, options, fine_tuning in trained:
        with fake_job(ranks) as topology:
            shape = Shape(0, 2048, 768, 64, top_k)
            layer = meta_layer(shape, torch.bfloat16, mc.DispatchConfig(**options), topology, fine_tuning)
            seen = []
            for tokens in (16384, 4001, 1001, 17, 1):
                with recorded_launches() as launches:
                    logged_step(layer, tokens)
                seen.append(set(specialisations(launches)))
        assert all(later <= seen[0] for later in seen), (ranks, top_k, options, set.union(*seen) - seen[0])


def test_a_new_token_count_compiles_nothing():
    in_a_new_process(changing_token_counts)
