import os

import pytest

_DEVICE = os.environ.get("TRT_SAMPLER_KERNEL_DEVICE", "cuda")


@pytest.fixture(params=[pytest.param(_DEVICE, marks=[] if _DEVICE == "cpu" else pytest.mark.gpu)])
def kernel_device(request):
    """What the reference is compared with. TRT_SAMPLER_KERNEL_DEVICE=cpu tries the tests without a GPU."""
    return request.param
