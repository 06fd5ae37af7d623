import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

# Triton reads this when it is imported, which importing moe_comm may do. The ranks inherit it.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
# Inductor would spend half a minute on trial builds for each instruction set that the CPU reports.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"
torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # The imported libraries stay to the end, and walking them makes each full collection slow.


@pytest.fixture(scope="module")
def pools():
    """Groups of real processes by size, each started at its first use and shared by a file's tests."""
    from ranks import Ranks

    by_size = {size: Ranks(size) for size in (1, 2, 3, 4, 5)}
    yield by_size
    for pool in by_size.values():
        pool.stop()


@pytest.fixture
def two_ranks(pools):
    return pools[2]


@pytest.fixture
def four_ranks(pools):
    return pools[4]


@pytest.fixture
def command(capsys):
    """Runs `moe-comm` in this process. Returns what it printed: its errors, if it is expected to fail."""
    from moe_comm.cli import main

    def run(*arguments, fails=False):
        capsys.readouterr()
        status, (out, errors) = main(list(map(str, arguments))), capsys.readouterr()
        assert status == (2 if fails else 0), out + errors
        return errors if fails else out

    return run
