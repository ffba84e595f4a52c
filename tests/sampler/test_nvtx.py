"""The NVTX ranges, which cost nothing unless they are asked for."""

import pytest
import torch

from tests.support import add, make_sampler
from trt_sampler import TorchSampler
from trt_sampler.common.nvtx import ranged


@pytest.mark.parametrize(("setting", "cuda"), [("", "13.0"), ("0", "13.0"), ("1", None)])
def test_a_call_is_left_as_it_is_unless_ranges_are_wanted_and_possible(monkeypatch, setting, cuda):
    monkeypatch.setenv("TRT_SAMPLER_NVTX", setting)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert ranged(TorchSampler.step) is TorchSampler.step


def test_a_range_is_named_after_its_call_and_closed_after_an_error_too(device, monkeypatch, mocker):
    sampler = make_sampler(4, device)
    request = add(sampler)
    monkeypatch.setenv("TRT_SAMPLER_NVTX", "1")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    watch = mocker.spy if device == "cuda" else mocker.patch.object
    push, pop = (watch(torch.cuda.nvtx, name) for name in ("range_push", "range_pop"))
    sample_async = ranged(TorchSampler.sample_async)
    assert sample_async(sampler, [request], logits=torch.eye(4, device=device)[2:3]).new_tokens.tolist() == [2]
    with pytest.raises(ValueError, match="logits"):
        sample_async(sampler, [request], None)
    assert (push.call_args_list, pop.call_count) == ([mocker.call("trt_sampler.sample_async")] * 2, 2)
