"""A direct launch is the launch that Triton would make. A stub stands in for the driver and the compiler."""

import itertools
import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from helpers import FP8

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from compiling import recorded_launches  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.runtime import JITFunction, driver  # noqa: E402
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402

import moe_comm as mc  # noqa: E402
from moe_comm._compat import triton_launch  # noqa: E402
from moe_comm.kernels.triton_kernels import launching  # noqa: E402
from moe_comm.pricing.presets import Shape  # noqa: E402
from moe_comm.tools.diagnostics.dry_run import fake_job, logged_step, meta_layer  # noqa: E402


class Machine:
    """Two GPUs, whose launches are only noted. A compiled kernel's `function` is its device and Triton's own key."""

    def __init__(self):
        self.device, self.streams, self.launches = 0, [100, 101], []

    def get_current_device(self):
        return self.device

    def get_current_stream(self, device):
        return self.streams[device]

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    @contextmanager
    def using(self, device):
        with mock.patch.object(self, "device", device):
            yield

    def run(self, x, y, z, stream, function, packed_metadata, description, enter_hook, exit_hook, *arguments):
        for hook in (enter_hook, exit_hook):
            if hook is not None:
                hook(description)
        identities = [argument if isinstance(argument, int | float) else id(argument) for argument in arguments]
        self.launches.append(((x, y, z), self.device, stream, function, packed_metadata, identities))

    def compile(self, kernel, key, signature, device, *_):
        compiled = SimpleNamespace(
            run=self.run, function=(device, key), packed_metadata=(kernel.__name__,), launch_metadata=lambda *_: "about"
        )
        kernel.device_caches[device][0][key] = compiled
        return compiled

    def check(self, kernel, programs, *arguments, device=0, **constants):
        """Launches twice directly, of which the second is from the cache, and once through Triton."""
        for _ in range(2):
            triton_launch.start_kernel(kernel, programs, device, arguments, constants)
        with self.using(device):
            kernel[(programs,)](*arguments, **constants)
        assert self.launches[-3] == self.launches[-2] == self.launches[-1]


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(driver, "_active", machine)
    monkeypatch.setattr(JITFunction, "_do_compile", lambda *arguments: machine.compile(*arguments))
    monkeypatch.setattr(torch.cuda, "device", machine.using)
    monkeypatch.setattr(triton_launch, "_current_device", machine.get_current_device)
    monkeypatch.setattr(triton_launch, "_loaded", {})
    return machine


def sample(value, count, WIDTH: tl.constexpr = 8):
    pass


@pytest.fixture
def kernel():
    return JITFunction(sample, do_not_specialize=["count"])


def test_calls_share_a_kernel_only_where_triton_does(machine, kernel):
    rows = torch.zeros(64, 64)
    values = [
        *(rows, rows.bfloat16(), rows.view(-1)[1:], rows.view(-1)[4:], None, (rows, rows), (rows, rows.view(-1)[1:])),
        *(0, 1, 2, 16, 17, -16, 2**31 - 1, 2**31, 2**31 + 1, 2**63, True, 1.0, (1, 16), (2, 16)),
        *(TensorDescriptor.from_tensor(base, [16, width]) for base in (rows, rows.half()) for width in (16, 32)),
    ]
    options = [{}, {"WIDTH": 16}, {"WIDTH": (1, 2)}, {"num_warps": 8}, {"num_stages": 8}]
    for value, count, constants, device in itertools.product(values, (1, 5, 2**31), options, (0, 1)):
        machine.check(kernel, 3, value, count, device=device, **constants)
    assert len(triton_launch._loaded) == len({launch[3] for launch in machine.launches}) >= 400


@pytest.mark.parametrize("options", [{}, {"wire_dtype": FP8, "chunks": 2}, {"gemm": "grouped_mm"}], ids=str)
def test_every_launch_of_a_layer(machine, options):
    with fake_job(16) as topology, recorded_launches() as launches:
        logged_step(meta_layer(Shape(0, 256, 128, 32, 4), torch.bfloat16, mc.DispatchConfig(**options), topology), 64)
    kernels = {}
    for kernel, programs, arguments in launches:
        if kernel.fn not in kernels:
            # The stubs go into a copy of the kernel, so that later tests on a GPU do not launch them.
            given = vars(kernel) if isinstance(kernel, JITFunction) else kernel.kwargs
            kernels[kernel.fn] = JITFunction(kernel.fn, **{name: given[name] for name in given if "specialize" in name})
        machine.check(kernels[kernel.fn], programs or 1, **arguments)
    assert len(kernels) > 5


def test_a_launch_follows_the_current_stream_and_restores_the_device(machine, kernel):
    machine.check(kernel, 1, 2, 3, device=1)
    machine.streams[1] = 7
    machine.check(kernel, 1, 2, 3, device=1)
    assert machine.launches[-2][1:3] == (1, 7)
    assert machine.device == 0


@pytest.mark.parametrize("name", ["launch_enter_hook", "launch_exit_hook"])
def test_hooks_that_come_later_see_each_launch(machine, kernel, monkeypatch, name):
    machine.check(kernel, 1, 2, 3)
    seen = []
    chain = triton.knobs.HookChain()
    chain.add(seen.append)
    for hook in (chain, seen.append, None):
        monkeypatch.setattr(triton.knobs.runtime, name, hook)
        machine.check(kernel, 1, 2, 3)
    kernel.add_pre_run_hook(lambda *_, **__: seen.append("before"))
    machine.check(kernel, 1, 2, 3)
    assert seen == ["about"] * 6 + ["before"] * 3


def test_debugging_that_is_turned_on_later_compiles_again(machine, kernel, monkeypatch):
    machine.check(kernel, 1, 2, 3)
    monkeypatch.setattr(triton.knobs.runtime, "debug", True)
    machine.check(kernel, 1, 2, 3)
    assert machine.launches[0][3] != machine.launches[-1][3]


def test_a_cached_launch_takes_three_python_calls(machine, kernel, monkeypatch):
    monkeypatch.setattr(launching, "INTERPRETED", False)
    rows, files = torch.zeros(4), []
    launching.launch(kernel, 1, rows, 3)
    sys.setprofile(lambda frame, event, _: event == "call" and files.append(frame.f_code.co_filename))
    launching.launch(kernel, 1, rows, 3)
    sys.setprofile(None)
    assert len(machine.launches) == 2
    assert len([file for file in files if file != __file__]) == 3


def test_tensors_on_two_devices_are_refused(kernel):
    with pytest.raises(ValueError, match=r"sample got tensors on \['cpu', 'meta'\]"):
        launching.launch(kernel, 1, torch.zeros(4), torch.zeros(4, device="meta"))
