"""Logprobs in SGLang's layout. `info` is its `SamplingBatchInfo`, and `tempers` says that they follow temperature."""

from typing import Any

import torch
from torch import Tensor

from trt_sampler.common.constants import MAX_SORTED
from trt_sampler.engine import EngineOutputs

_FLOOR = torch.finfo(torch.float32).min  # what SGLang reports in place of -inf, which JSON lacks


def num_top_in_launch(info: Any, nums_top: list[int], named_ids: list[list[int] | None], tempers: bool) -> int | None:
    """How many of the best tokens to ask of the launch, or None where SGLang's code must compute the logprobs."""
    if named_ids.count(None) != len(named_ids):  # the launch reports them in place of the best tokens, not beside them
        return None
    # Beside a row that samples, SGLang tempers the logprobs of a row with top_k=1. The launch never does.
    if tempers and info.facts.any_greedy and not info.facts.all_greedy:
        return None
    num_top = max(nums_top)
    return num_top if num_top <= MAX_SORTED else None


def of_every_token(logits: Tensor, info: Any, tempers: bool) -> Tensor:
    """What SGLang's code starts from."""
    return torch.log_softmax(logits / info.temperatures if tempers and not info.facts.all_greedy else logits, -1)


def write(out: EngineOutputs, nums_top: list[int], logits_output: Any) -> None:
    """Hands the launch's logprobs to SGLang.

    They are made contiguous because a pipeline stage sends them as they are. It costs no extra launch, since copying a
    strided tensor to the host would take one.
    """
    assert out.logprobs is not None
    assert out.logprob_ids is not None
    logits_output.next_token_logprobs = out.logprobs.select(1, 0).clamp_min(_FLOOR)
    if width := out.logprobs.shape[1] - 1:
        values, ids = out.logprobs.narrow(1, 1, width).clamp_min(_FLOOR), out.logprob_ids.narrow(1, 1, width)
        is_even = {*nums_top} <= {0, width}  # SGLang does not read the row of a request that asked for none
        logits_output.next_token_top_logprobs_val = values if is_even else _cut(values, nums_top)
        logits_output.next_token_top_logprobs_idx = ids.contiguous() if is_even else _cut(ids, nums_top)


def _cut(rows: Tensor, lengths: list[int]) -> list[Tensor]:
    return [row[:length] for row, length in zip(rows.unbind(), lengths, strict=True)]
