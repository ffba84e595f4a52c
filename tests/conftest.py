import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--update-golden", action="store_true", help="rewrite the files in golden/")
    parser.addoption("--shared-memory", type=int, default=0, help="the kB that a block may take, as on a smaller GPU")


def pytest_configure(config):
    if kilobytes := config.getoption("--shared-memory"):
        from trt_sampler.backends import cuda

        cuda.SHARED_MEMORY_LIMIT = 1024 * kilobytes


def pytest_runtest_setup(item):
    # Skipping here, and not with a mark on each test, folds all of them into one line of the summary.
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on the reference, and on the kernels where there is a GPU."""
    return request.param
