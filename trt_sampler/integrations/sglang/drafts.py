"""Drawing a chain of drafts under each request's settings, where SGLang would take the drafter's best tokens."""

from typing import Any

import torch
from sglang.srt.runtime_context import get_exec, get_spec
from torch import Tensor

from trt_sampler.integrations import plug_in
from trt_sampler.integrations.sglang.hooks import wrap
from trt_sampler.integrations.sglang.slots import Slots

ALGORITHMS = ("EAGLE", "EAGLE3", "STANDALONE")


def obstacle(algorithm: str, is_declined: bool) -> str | None:
    """Why SGLang has to draw the drafts, if it has to."""
    causes = {
        f"{algorithm} has a way of its own": algorithm not in ALGORITHMS,
        "they form a tree": get_spec().speculative_eagle_topk != 1,
        "--enable-multi-layer-eagle is set": get_spec().enable_multi_layer_eagle,
        "--enable-nvidia-megakernel is set": get_exec().kernel.enable_nvidia_megakernel,
        f"{plug_in.ENGINE_DRAFTS} is set": is_declined,
    }
    return next((cause for cause, holds in causes.items() if holds), None)


def vocabulary_of(worker: Any, vocab_size: int) -> list[int] | None:
    """The target's id for each of the drafter's logits, if it lacks some of the target's."""
    if worker.hot_token_id is not None:
        return worker.hot_token_id.tolist()
    return list(range(width)) if (width := worker.draft_probs_vocab_size) < vocab_size else None


class Drafter:
    """It extends an `EagleDraftWorker`, before that captures its graphs.

    The worker draws a chain's first draft after the drafter has read the latest tokens, and the others in a loop.
    """

    def __init__(self, worker: Any, slots: Slots) -> None:
        from sglang.srt.speculative.eagle_draft_extend_cuda_graph_runner import EAGLEDraftExtendCudaGraphRunner

        self._sampler, self._binding = slots.sampler, slots.binding_for_graphs
        self._columns = None  # the drafter's column for each of the target's ids, since SGLang maps them back
        if (ids := worker.hot_token_id) is not None:
            self._columns = torch.zeros(slots.sampler.vocab_size, dtype=torch.int64, device=slots.sampler.device)
            self._columns[ids] = torch.arange(len(ids), device=self._columns.device)
        self._loop: tuple[Tensor, Tensor] | None = None  # the slots and lengths of the batch that is in the loop
        self._depth = 0
        self._latest: Any = None  # the drafter's latest `LogitsProcessorOutput` outside the loop
        wrap(worker, "_run_draft_extend_for_prefill", self._after_prefill)
        wrap(worker, "_draft_extend_for_decode", self._after_verification)
        wrap(worker, "draft_forward", self._run_loop)
        wrap(worker.draft_runner, "forward", self._forward)
        wrap(EAGLEDraftExtendCudaGraphRunner, "execute", self._replay)

    def _after_prefill(self, original: Any, batch: Any, **options: Any) -> Any:
        draft_input = original(batch, **options)
        self._draw_first(draft_input, batch.req_pool_indices, batch.seq_lens)
        return draft_input

    def _after_verification(self, original: Any, batch: Any, result: Any, **options: Any) -> None:
        original(batch, result, **options)  # it cuts the drafter's output down to each request's last accepted row
        self._draw_first(result.next_draft_input, batch.req_pool_indices, result.new_seq_lens)

    def _draw_first(self, draft_input: Any, slots: Tensor, positions: Tensor) -> None:
        output, self._latest = self._latest, None
        if positions.shape[0]:
            draft_input.topk_index = self._draw(output.next_token_logits, slots, positions, 0)

    def _run_loop(self, original: Any, batch: Any, **options: Any) -> Any:
        self._depth = 0
        self._loop = None if batch.forward_mode.is_idle() else (batch.req_pool_indices, batch.seq_lens)
        try:
            return original(batch, **options)
        finally:
            self._loop = None

    def _forward(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if self._loop is None:
            self._latest = result.logits_output
            return result
        self._depth += 1
        (slots, lengths), logits = self._loop, result.logits_output.next_token_logits
        drafts = self._draw(logits, slots, lengths + self._depth, self._depth)
        logits.scatter_(1, drafts, torch.finfo(logits.dtype).max)  # the loop goes on with each row's best token
        return result

    def _replay(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._latest = original(*args, **kwargs)
        return self._latest

    def _draw(self, logits: Tensor, slots: Tensor, positions: Tensor, depth: int) -> Tensor:
        """Returns the drafter's columns, [B, 1]."""
        ids = self._sampler.draft(self._binding, logits, depth=depth, positions=positions, slots=slots)
        return (ids if self._columns is None else self._columns[ids]).unsqueeze(1)
