"""Compiles the kernels that a layer launches, for GPUs that this machine need not have."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from moe_comm.kernels import gpu
from moe_comm.kernels.triton_kernels import gemm, launching, weight_gradient

#: The most shared memory that a block can have, in KB.
SHARED_KB = {80: 163, 89: 99, 90: 227, 100: 227, 120: 99}


@contextmanager
def recorded_launches(architecture=90):
    """Yields a list of (kernel, programs, arguments by name), with the tiles of `architecture`."""
    launches = []
    gemm._setup.cache_clear()
    weight_gradient._setup.cache_clear()
    with (
        mock.patch.object(launching, "listeners", [lambda *launch: launches.append(launch)]),
        mock.patch.object(gpu, "ASSUMED_GPU", gpu.ASSUMED_GPU._replace(architecture=architecture)),
    ):
        yield launches


def specialisations(launches, architecture=90):
    """What Triton would compile for these launches, by its own rules, without repeats."""
    target = GPUTarget("cuda", architecture, 32)
    backend, found = make_backend(target), {}
    for kernel, _, arguments in launches:
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        bound, specialisation, options = bind(**arguments)
        key = kernel.__name__, str(specialisation), str(options)
        options, signature, constexprs, attributes = kernel._pack_args(
            backend, dict(options), bound, specialisation, options
        )
        # The interpreter ignores annotations, but a compiled kernel would expect a number for an `int` that is None.
        assert all(signature[name] == "constexpr" for name, value in bound.items() if value is None), signature
        found[key] = ASTSource(kernel, signature, constexprs, attributes), target, vars(options), arguments
    return found


def compiled(source, target, options):
    """The binary, the registers of a thread, and the bytes that a thread spills."""
    binary = triton.compile(source, target=target, options=options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return binary, *map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
