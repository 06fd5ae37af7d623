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
files = [str(Path(__file__).parent / "kernels" / name) for name in ("test_kernels.py", "test_thin_gemms.py")]
sys.exit(pytest.main([*files, "-k", "cpp and not beyond", "--capture=sys"]))
