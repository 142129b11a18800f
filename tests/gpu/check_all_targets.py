"""The GPUs that only a build for all targets has cubins for. `make test-cuda-targets` runs this."""

import pytest

from .test_images import targets_for


@pytest.mark.parametrize(
    ("capability", "target"), [(100, "sm_100"), (103, "sm_100"), (120, "sm_120"), (121, "sm_120")]
)
def test_each_blackwell_chip_gets_a_cubin(capability, target):
    assert targets_for(capability) == {target}
