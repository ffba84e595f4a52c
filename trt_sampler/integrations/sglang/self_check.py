"""Gives the same probe requests to SGLang's sampling pipeline and to ours, in a pool of their own.

The two have different noise. So a probe that samples is judged by its kept set and logprobs, and drafts meet a greedy
request.
"""

from array import array
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.req import Req
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.runtime_context import get_exec
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.sampling.sampling_params_pool import SamplingParamsPool
from sglang.srt.sampling.verify_rows import VerifyRows
from torch import Tensor

from trt_sampler.integrations.plug_in import SGLANG
from trt_sampler.integrations.sglang.pipeline import Pipeline
from trt_sampler.integrations.sglang.slots import Slots

_WIDTH = 16  # so many tokens have a finite logit
_OUTPUT = [2, 0, 2]
_EDITS = {"repetition_penalty": 1.3, "frequency_penalty": 0.37, "presence_penalty": 0.21, "logit_bias": {"2": 0.4}}
_FILTERS = (
    {"temperature": 0},
    {"temperature": 0.7, "top_k": 5},
    {"top_k": 6, "top_p": 0.7},  # it keeps another set if top-p is a share of what top-k left
    {"temperature": 1.4, "top_k": 12, "min_p": 0.3},
)
# Each row's token, and its parent. With the edits above, the greedy tokens are 1, 0 and 3.
_TREES = (([2, 1, 0, 5], [-1, 0, 1, 2]), ([2, 3, 1, 0], [-1, 0, 0, 2]))


def run(theirs: Any, vocab_size: int, device: torch.device, has_drafts: bool) -> None:
    """Raises UnsupportedEngine where the two disagree."""
    pool = SamplingParamsPool(2, vocab_size, device)
    ours = Pipeline(theirs, Slots(pool, "", max_drafts=3))
    row = torch.full((1, vocab_size), -torch.inf, device=device)
    row[0, :_WIDTH] = 1 - torch.arange(_WIDTH) / 4

    def answer(pipeline: Any, settings: dict[str, Any], tree: Any) -> dict[str, Any]:
        masks = {} if "logit_bias" in settings else {"return_sampling_mask": True, "sampling_logprobs_mode": "support"}
        request = Req("", "", array("q", [1]), SamplingParams(**settings), True, _WIDTH, **masks)
        request.output_ids.extend(_OUTPUT)
        batch, found = admit([request], pool), {}
        if tree is None:
            output = sample(pipeline, batch, row.clone())[1]
        else:
            accept, output = verify(pipeline, batch, row.repeat(len(tree[0]), 1), [tree])
            rows = accept.accept_index[0, : int(accept.accept_lens)]
            found = {"accepted rows": rows, "tokens": accept.tokens[rows]}
        if (kept := output.sampling_mask_output) is not None:
            size = int(kept.lengths[0])
            found = {"kept sets": kept.token_ids[0, :size], "kept logprobs": kept.support_logprobs[0, :size]}
        ids, logprobs = output.next_token_top_logprobs_idx[0], output.next_token_top_logprobs_val[0]
        return found | {"best tokens": ids, "logprobs": logprobs}

    probes: list[Any] = [(settings, None) for settings in (*_FILTERS, {"temperature": 0.7, "top_k": 5, **_EDITS})]
    probes += [({"temperature": 0, **_EDITS}, tree) for tree in _TREES if has_drafts]
    with SGLANG.self_check(), get_exec().kernel.override(sampling_backend="pytorch"):
        for probe in probes:
            found, expected = (answer(pipeline, *probe) for pipeline in (ours, theirs))
            for what in found:
                SGLANG.require_agreement(what, probe, found[what], expected[what])


def admit(requests: list[Any], pool: Any) -> Any:
    """A batch of these requests, as much of it as sampling reads."""
    device, slots = pool.table.values.device, torch.arange(len(requests), 0, -1)
    for request, slot in zip(requests, slots.tolist(), strict=True):
        request.kv.req_pool_idx = slot
    pool.admit(requests)
    info = SamplingBatchInfo(vocab_size=pool.penalty_state_pool.vocab_size, device=device.type)
    info.set_launch_state(requests, pool.gather(slots.to(device), slots), num_prefill_rows=0)
    lengths = torch.tensor([request.seqlen for request in requests], device=device)
    return SimpleNamespace(
        reqs=requests,
        device=device.type,
        forward_mode=ForwardMode.DECODE,
        sampling_info=info,
        req_pool_indices=slots.to(device),
        seq_lens=lengths,
        positions=lengths - 1,
        return_logprob=any(request.return_logprob for request in requests),
        top_logprobs_nums=[request.logprob.top_logprobs_num for request in requests],
        token_ids_logprobs=[request.logprob.token_ids_logprob for request in requests],
    )


def sample(pipeline: Any, batch: Any, logits: Tensor) -> tuple[Tensor, Any]:
    output = LogitsProcessorOutput(next_token_logits=logits)
    return pipeline.sample(output, batch, observer=None, graph_token_ids=None), output


def verify(pipeline: Any, batch: Any, logits: Tensor, trees: Any) -> tuple[Any, Any]:
    """As SGLang's workers do it. Each tree is the tokens of its rows, and their parents."""
    from sglang.srt.speculative.eagle_worker_common import accept_draft_tree

    def first_child(parents: list[int], of: int, after: int) -> int:
        return next((row for row in range(after + 1, len(parents)) if parents[row] == of), -1)

    width, ints = len(trees[0][0]), batch.seq_lens.new_tensor
    children = [[first_child(parents, row, row) for row in range(width)] for _, parents in trees]
    siblings = [[first_child(parents, parents[row], row) for row in range(width)] for _, parents in trees]
    drafts = SimpleNamespace(
        draft_token=ints([tokens for tokens, _ in trees]).flatten(),
        draft_token_num=width,
        max_tree_depth=width,
        tree_topk=1 if max(map(max, siblings)) < 0 else -1,
        retrieve_index=ints(range(len(logits))).view(-1, width),
        retrieve_next_token=ints(children),
        retrieve_next_sibling=ints(siblings),
        positions=None,
        custom_mask=None,
    )
    batch = SimpleNamespace(**vars(batch) | {"seq_lens": batch.positions})
    output = LogitsProcessorOutput(next_token_logits=logits)
    step = pipeline.bind_verify(batch, VerifyRows.tree(drafts, full_mask=False))
    accept = accept_draft_tree(
        batch,
        *step.adjust(output, host_tree=None, barrier=None),
        watermark=False,
        verify_input=drafts,
        logits_output=output,
        speculative_runtime_hooks=SimpleNamespace(local_keys=None),
    )
    return step.commit(accept, logits_output=output), output
