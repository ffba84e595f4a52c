"""What most tests need: a sampler, logits that depend on the prefix alone, and a decode loop."""

import gc
import inspect
import itertools
import multiprocessing
import os
import sys
import zlib
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

import trt_sampler
from trt_sampler import Request, SamplingParams, TorchSampler

DEFAULT_MODEL = "EleutherAI/pythia-14m"
MODEL = os.environ.get("TRT_SAMPLER_TEST_MODEL", DEFAULT_MODEL)  # a folder, on a machine that is offline


def require_engine(engine):
    """Skips the test module that calls it. `engine` is VLLM or SGLANG."""
    if engine.installed_version() is None:
        pytest.skip(f"needs {engine.name}: see docs/{engine.distribution}.md", allow_module_level=True)


def forkserver():
    """A context whose processes start with the slow imports done. A test run has one such server, and so one list."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["torch", "flashinfer", "transformers.models.gpt_neox.modeling_gpt_neox", "xgrammar"]
    )
    return context


def make_sampler(vocab_size, device="cpu", **args):
    args = {"max_num_sequences": 64, "max_seq_len": 128, "seed": 0, **args}
    return TorchSampler(TorchSampler.Args(vocab_size=vocab_size, device=device, **args))


def add(sampler, prompt=(0,), **params):
    request = Request(list(prompt), SamplingParams(**params))
    sampler.add_request(request)
    return request


def step(sampler, requests, logits, **kwargs):
    """One whole step. `logits` may be nested lists, or a tensor on any device."""
    logits = logits if isinstance(logits, torch.Tensor) else torch.tensor(logits, dtype=torch.float32)
    state = sampler.sample_async(requests, logits.to(sampler.device), **kwargs)
    sampler.update_requests(state)
    return state


def toy_model(vocab_size, scale=2.0, seed=0, dtype=torch.float32):
    """Maps prefixes to logits, the same on every machine and in every batch."""

    def model(prefixes):
        rows = np.empty((len(prefixes), vocab_size), np.float32)
        for row, prefix in zip(rows, prefixes, strict=True):
            key = zlib.crc32(np.array([seed, *prefix], "<i8").tobytes())
            row[:] = np.random.RandomState(key).standard_normal(vocab_size) * scale
        return torch.from_numpy(rows).to(dtype)

    return model


def decode(sampler, requests, model, drafter=None):
    """Steps added requests to their end. `drafter(request)` may set drafts before each step."""
    while running := [request for request in requests if not request.finished]:
        if drafter is not None:
            for request in running:
                drafter(request)
        step(sampler, running, model([prefix for request in running for prefix in request.row_prefixes()]))
    return requests


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def interrupted(call, number, package=trt_sampler):
    """Presses Ctrl-C at that entry or return among the package's calls. Returns whether there were as many.

    The features and the reference make hundreds of calls that leave the same state behind, so every seventh counts.
    """
    events, inner_events, folder = itertools.count(), itertools.count(), str(Path(package.__file__).parent)

    def trace(frame, event, _):
        if event in ("call", "return"):
            is_inner = any(part in frame.f_code.co_filename for part in ("/features/", "/reference/"))
            if not (is_inner and next(inner_events) % 7) and next(events) == number:
                raise KeyboardInterrupt
        return trace

    def trace_ours(frame, event, argument):
        code = frame.f_code
        ours = frame.f_back.f_code.co_filename.startswith(folder) and code.co_name.isidentifier()
        swallows_errors = code.co_flags & inspect.CO_GENERATOR or code.co_name == "__del__"
        return trace(frame, event, argument) if ours and not swallows_errors else None

    before, modes = sys.gettrace(), torch.is_grad_enabled()
    gc.disable()  # it may finalise another test's sampler here, and a finaliser would swallow the interrupt
    sys.settrace(trace_ours)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
        gc.enable()
        torch.set_grad_enabled(modes)
    return False


@contextmanager
def no_sync():
    """A context in which waiting for the GPU raises."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
