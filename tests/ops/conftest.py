from contextlib import contextmanager

import pytest
import torch


@pytest.fixture
def no_sync():
    """A context in which waiting for the GPU raises."""

    @contextmanager
    def forbid():
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    return forbid
