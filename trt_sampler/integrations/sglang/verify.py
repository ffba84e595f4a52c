"""Verifying drafts in one launch, for the algorithms that SGLang verifies with `eagle_sample`."""

from functools import partial
from typing import Any

from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_spec, max_speculative_num_draft_tokens
from sglang.srt.sampling.grammar_mask import build_verify_grammar_mask
from torch import Tensor

from trt_sampler.args import largest
from trt_sampler.engine import Binding, EngineOutputs, TreeDrafts
from trt_sampler.integrations.sglang import logprobs
from trt_sampler.integrations.sglang.hooks import wrap

ALGORITHMS = ("EAGLE", "EAGLE3", "FROZEN_KV_MTP", "NGRAM", "STANDALONE")


def max_drafts() -> int:
    return max(max_speculative_num_draft_tokens() - 1, 1)


def obstacle(algorithm: str, draws_drafts: bool) -> str | None:
    """Why SGLang has to verify the drafts, if it has to."""
    spec = get_spec()
    if algorithm not in ALGORITHMS:
        return f"{algorithm} has a verifier of its own"
    if min(spec.speculative_accept_threshold_single, spec.speculative_accept_threshold_acc) < 1:
        return "an acceptance threshold is below 1"
    if envs.SGLANG_SIMULATE_ACC_LEN.get() > 0:
        return "SGLANG_SIMULATE_ACC_LEN is set"
    if spec.speculative_use_rejection_sampling and not draws_drafts:
        return "--speculative-use-rejection-sampling is set, and only SGLang knows how it drew them"
    if max_drafts() > largest("max_draft_len"):
        return f"a request has more than {largest('max_draft_len')} of them"
    return None


def take_over(pipeline: Any) -> None:
    from sglang.srt.managers.scheduler_components import internal_state
    from sglang.srt.speculative import eagle_post_verify_graphs, eagle_worker_common

    def refuse_threshold(original: Any, controller: Any, name: str, value: float) -> None:
        if value < 1:
            raise internal_state.UpdateRejected(f"trt_sampler verifies the drafts, so {name} must stay at 1.")
        original(controller, name, value)

    wrap(eagle_worker_common, "eagle_sample", _accept)
    wrap(eagle_post_verify_graphs, "eagle_sample", partial(_accept_in_graph, pipeline))
    wrap(internal_state.SchedulerInternalStateController, "_validate_accept_threshold", refuse_threshold)


class Verification:
    """One batch's, in the place of SGLang's `VerifyStep`. SGLang calls `adjust`, `eagle_sample` and `commit`."""

    watermark = None

    def __init__(self, pipeline: Any, batch: Any, rows: Any) -> None:
        self._pipeline, self._batch, self._stock = pipeline, batch, pipeline.stock.bind_verify(batch, rows)
        self.facts, self.needs_host_tree = batch.sampling_info.facts, self._stock.needs_host_tree
        self._out: EngineOutputs | None = None

    def adjust(self, logits_output: Any, *, host_tree: Any, barrier: Any) -> tuple[Tensor, Any]:
        """Makes the edits that the launch will not. SGLang hands the two results to `eagle_sample`."""
        batch, facts = self._batch, self.facts
        if batch.forward_mode.is_idle():
            return self._stock.adjust(logits_output, host_tree=host_tree, barrier=barrier)
        can_edit, self._num_top = self._pipeline.plan(batch)
        self._edits = can_edit and (facts.penalties or facts.logit_bias)
        if not can_edit:
            self._stock.adjust(logits_output, host_tree=host_tree, barrier=barrier)
        elif facts.grammar:
            if barrier is not None:
                barrier()  # it advances the grammars over the step in flight
            logits, info = logits_output.gather_vocab_shard(), batch.sampling_info
            sizes = {"vocab_size": info.vocab_size, "device": logits.device}
            if (mask := build_verify_grammar_mask(grammars=info.grammars, tree=host_tree, **sizes)) is not None:
                mask.apply(logits)
        return logits_output.next_token_logits, self

    def accept(self, drafts: Any, logits_output: Any) -> EngineOutputs:
        binding, self._is_chain = self._pipeline.slots.binding(self._edits), drafts.tree_topk == 1
        self._out = _step(self._pipeline, binding, drafts, self._batch, logits_output, self._num_top)
        return self._out

    def commit(self, accept: Any, *, logits_output: Any) -> Any:
        pipeline, batch, out = self._pipeline, self._batch, self._out
        if out is None:  # the batch is idle, or a graph has verified it
            pipeline.errors = pipeline.errors_in_graphs[: len(accept.accept_lens)].clone()
            return self._stock.commit(accept, logits_output=logits_output)
        pipeline.errors = out.errors
        if self.facts.custom_logit_processor or (batch.return_logprob and self._num_top is None):
            return self._stock.commit(accept, logits_output=logits_output)
        if self.facts.penalties:
            batch.sampling_info.penalties.commit(out.tokens)  # it passes over -1
        if batch.return_logprob:
            order = None if self._is_chain else accept.accept_index.view(-1)
            logprobs.write(out, len(accept.tokens), batch.top_logprobs_nums, logits_output, order)
            logits_output.next_token_logprobs = logits_output.next_token_logprobs.view_as(accept.accept_index)
        return accept


def _accept(original: Any, drafts: Any, batch: Any, output: Any, logits: Tensor, info: Any, **options: Any) -> Any:
    if type(info) is not Verification:
        return original(drafts, batch, output, logits, info, **options)
    out = info.accept(drafts, output)
    return out.row_tokens, out.counts, out.emitted_rows


def _accept_in_graph(pipeline: Any, _: Any, drafts: Any, batch: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
    """SGLang replays these graphs only for batches with no edits."""
    out = _step(pipeline, pipeline.slots.binding_for_graphs, drafts, batch, output, None)
    pipeline.errors_in_graphs[: len(out.errors)] = out.errors
    return out.row_tokens, out.counts, out.emitted_rows


def _step(pipeline: Any, binding: Binding, drafts: Any, batch: Any, output: Any, num_top: Any) -> EngineOutputs:
    """A batch's lengths leave out the root's token, and so are its position."""
    tree = TreeDrafts(input_ids=drafts.draft_token.view(-1, drafts.draft_token_num), max_tokens=drafts.max_tree_depth)
    if drafts.tree_topk != 1:
        tree.first_children, tree.next_siblings = drafts.retrieve_next_token, drafts.retrieve_next_sibling
    return pipeline.slots.sampler.step(
        binding,
        output.gather_vocab_shard(),
        slots=batch.req_pool_indices,
        positions=batch.seq_lens,
        drafts=tree,
        logprobs=num_top,
        split_logprobs=num_top is not None,
    )
