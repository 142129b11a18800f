import os
import sys

import pytest

from kernels.backends import PACKAGE, STAND_IN

from . import driver

if str(STAND_IN) not in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep):
    raise pytest.UsageError(f"these tests need LD_LIBRARY_PATH={STAND_IN}")
sys.path.insert(0, str(PACKAGE.parent))
# One allocation for each tensor, so that each is poisoned and guarded.
os.environ["TF_GPU_ALLOCATOR"] = "cuda_malloc"


@pytest.fixture
def clean_launches():
    with driver.counting("faults", "foreign launches", "default stream") as rises:
        yield
    assert not any(rises.values()), rises
