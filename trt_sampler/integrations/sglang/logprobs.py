"""Logprobs in SGLang's layout."""

from typing import Any

from torch import Tensor

from trt_sampler.common.constants import MAX_SORTED
from trt_sampler.engine import EngineOutputs


def num_top_in_launch(batch: Any) -> int | None:
    """How many of the best tokens to ask of the launch, or None where SGLang's code must compute the logprobs."""
    named_ids = batch.token_ids_logprobs or []
    if named_ids.count(None) != len(named_ids):  # the launch reports them in place of the best tokens, not beside them
        return None
    num_top = max(batch.top_logprobs_nums)
    return num_top if num_top <= MAX_SORTED else None


def write(out: EngineOutputs, rows: int, nums_top: list[int], output: Any, order: Tensor | None = None) -> None:
    """Hands SGLang views of the launch's logprobs.

    rows:  how many the logits have, and each request has as many as any other.
    order: the rows to report, if they are not all of them in turn.
    """
    assert out.logprobs is not None
    assert out.logprob_ids is not None
    drawn, values = out.logprobs.tensor_split([rows])
    output.next_token_logprobs = drawn if order is None else drawn[order]
    if not (width := values.shape[0] // rows):
        return
    tops: list[Any] = [values.view(rows, width), out.logprob_ids[rows:].view(rows, width)]
    if order is not None:
        tops = [each[order] for each in tops]
    if not {*nums_top} <= {0, width}:  # SGLang does not read the rows of a request that asked for none
        per_request = tops[0].shape[0] // len(nums_top)
        tops = [[row[: nums_top[at // per_request]] for at, row in enumerate(each.unbind())] for each in tops]
    output.next_token_top_logprobs_val, output.next_token_top_logprobs_idx = tops
