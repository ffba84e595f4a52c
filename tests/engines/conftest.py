"""vLLM takes long to start, and a process can hold one engine at a time. So tests share a few, and run by engine."""

import contextlib
import functools

import pytest


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Tests that start an engine of their own come first."""
    items.sort(key=lambda item: item.callspec.params.get("llm", "") if hasattr(item, "callspec") else "")


@pytest.fixture(scope="session")
def toy_model(tmp_path_factory):
    from tests.engines import vllm_engines

    return vllm_engines.save_toy_model(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="session")
def shared_engine(toy_model):
    from tests.engines import vllm_comparison

    @functools.lru_cache(maxsize=1)
    def start(kind):
        stack.close()
        return stack.enter_context(vllm_comparison.running(kind, toy_model))

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture
def llm(request, shared_engine):
    """The engine that `vllm_comparison.on` names, with the plug-in newly installed."""
    from tests.engines.vllm_engines import worker_of

    engine = shared_engine(request.param)
    worker_of(engine).reset()
    vars(engine.llm_engine.input_processor).pop("extra_reader", None)  # it holds what an earlier test had patched
    return engine
