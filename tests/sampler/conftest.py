import pytest

from trt_sampler.args import BACKENDS


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param
