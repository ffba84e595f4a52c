"""The backends that callers without a sampler share: one for each device and vocabulary size."""

import torch

from trt_sampler.backends import Backend, BackendConfig, make_backend, resolve_device

_backends: dict[tuple[torch.device, int], Backend] = {}


def backend_for(device: torch.device, vocab_size: int) -> Backend:
    """A backend without slots, built at its first use."""
    backend = _backends.get((device, vocab_size))
    if backend is None:
        device = resolve_device(device)
        backend = make_backend(BackendConfig(vocab_size=vocab_size), device)
        # A workspace allocated during a capture belongs to that graph.
        if device.type == "cpu" or not torch.cuda.is_current_stream_capturing():
            _backends[device, vocab_size] = backend
    return backend
