"""Runs the C++ kernels' tests on the build in the given folder. `make sanitize` calls it."""

import importlib.util
import sys
from pathlib import Path

import pytest

import moe_comm

(library,) = Path(sys.argv[1]).glob("moe_comm/_native*.so")
assert b"__asan_init" in library.read_bytes(), f"{library} was built without AddressSanitizer"
spec = importlib.util.spec_from_file_location("moe_comm._native", library)
moe_comm._native = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(moe_comm._native)
sys.exit(
    pytest.main([str(Path(__file__).parent / "kernels/test_kernels.py"), "-k", "cpp and not beyond", "--capture=sys"])
)
