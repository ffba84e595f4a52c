"""A worker that gives random logits both to vLLM's samplers and to ours, and compares all that they return.

The two have different noise. So vLLM's draw is checked against ours and then replaced by it, and the rest of vLLM's
code scores our tokens.
"""

import os
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from vllm import SamplingParams
from vllm.config import SpeculativeConfig
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor
from vllm.v1.worker.gpu.sample.thinking_budget import ThinkingBudgetState
from vllm.v1.worker.gpu.spec_decode import rejection_sampler

from tests.engines import vllm_engines
from trt_sampler.integrations.plug_in import ENGINE_DRAFTS
from trt_sampler.integrations.vllm import install

LIKELY = 24  # the first tokens are so likely that sequences repeat them, and penalties and bad words matter
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
HAS_DRAFT_SCALE = hasattr(SpeculativeConfig, "draft_temperature_scale")


def on(*kinds):
    """Gives a test's `llm` each of these engines: "plain", "ngram", or "drafter", whose drafts come with logits."""
    return pytest.mark.parametrize("llm", kinds, indirect=True)


@contextmanager
def running(kind, model):
    options = {
        "plain": {"async_scheduling": True, "num_gpu_blocks_override": 10},
        "ngram": {"speculative_config": NGRAM, "num_gpu_blocks_override": 10},
        "drafter": {"speculative_config": vllm_engines.drafter(model)},
    }[kind]
    if kind == "drafter" and HAS_DRAFT_SCALE:
        options["speculative_config"]["draft_temperature_scale"] = 0.5
    options |= {"worker_cls": f"{__name__}.Worker", "logits_processors": [SetLogits]}
    options |= vllm_engines.EVERY_STATE | {"max_logprobs": -1, "max_num_batched_tokens": 32}
    with mock.patch.dict(os.environ, {ENGINE_DRAFTS: "1"}), vllm_engines.running(model, **options) as llm:
        yield llm


def generate(llm, requests):
    """Each request is its prompt's ids and its settings."""
    return [result.outputs[0] for result in results_of(llm, requests)]


def results_of(llm, requests):
    assert not llm.llm_engine.has_unfinished_requests(), "an earlier test broke the engine, which would now spin"
    prompts = [{"prompt_token_ids": prompt} for prompt, _ in requests]
    return llm.generate(prompts, [SamplingParams(**settings) for _, settings in requests], use_tqdm=False)


def compare(llm, requests, mode):
    """Returns the outputs, and counts of what was compared. The worker raises where the samplers differ."""
    worker = vllm_engines.worker_of(llm)
    worker.reinstall(mode)
    worker.comparing = True
    try:
        return generate(llm, requests), +worker.seen
    finally:
        worker.comparing = False


class Worker(gpu_worker.Worker):
    """seen:  counts of what the compared steps held. They are compared once `comparing` is set.
    table: if set, its row t takes the place of the logits after token t.
    """

    comparing = False
    table = None

    def load_model(self, **options):
        super().load_model(**options)
        runner = self.model_runner
        self.stock = runner.sampler, runner.rejection_sampler
        self.reset()

    def reset(self):
        self.table = None
        self.reinstall("raw_logprobs")

    def uninstall(self):
        for finished in list(self.model_runner.req_states.req_id_to_index):  # the next step would remove them
            self.model_runner._remove_request(finished)
        self.model_runner.sampler, self.model_runner.rejection_sampler = self.stock
        for method in ("compute_prompt_logprobs", "compute_prompt_token_id_logprobs"):
            vars(self.model_runner.prompt_logprobs_worker).pop(method, None)
        for method in ("determine_available_memory", "compile_or_warm_up_model"):
            vars(self).pop(method, None)

    def reinstall(self, logprobs_mode):
        runner, self.seen = self.model_runner, Counter()
        self.uninstall()
        runner.sampler.thinking_budget_state = self._new_budgets()
        runner.prompt_logprobs_worker.logprobs_mode = logprobs_mode
        runner.sampler.logprobs_mode = self.vllm_config.model_config.logprobs_mode = logprobs_mode
        install(self)
        self.ours = runner.sampler, runner.rejection_sampler
        self.generator = torch.Generator().manual_seed(0)
        runner.sampler = Calling(self._sample, runner.sampler)
        runner.rejection_sampler = runner.rejection_sampler and Calling(self._verify, runner.rejection_sampler)
        # The two share all other state, but ours takes the thinking budgets out of its own.
        self.stock[0].thinking_budget_state = self._new_budgets()
        runner.sampler.add_request = self._add_request

    def _new_budgets(self):
        return ThinkingBudgetState(self.model_runner.req_states, self.vllm_config.reasoning_config)

    def _add_request(self, slot, params):
        self.ours[0].add_request(slot, params)
        budgets, states = self.stock[0].thinking_budget_state, self.stock[0].req_states
        budgets.add_request(slot, params)
        budgets.apply_staged_writes()
        self.seen.update(readmitted=int(states.prefill_len.np[slot] > states.prompt_len.np[slot]))

    def _from_table(self, logits, batch):
        return logits if self.table is None else self.table.to(logits)[batch.input_ids[batch.logits_indices].long()]

    def _random_logits(self, like):
        logits = torch.randn(like.shape, generator=self.generator)
        logits[:, :LIKELY] += 7
        return logits.to(like).masked_fill(like.isinf(), -torch.inf)  # a grammar's bans stay

    def _sample(self, logits, batch):
        if not self.comparing:
            return self.ours[0](self._from_table(logits, batch), batch)
        logits, stock = self._random_logits(logits), self.stock[0]
        ours, draw = self.ours[0](logits, batch), stock.sample

        def with_our_tokens(*args, **options):
            tokens, processed = draw(*args, **options | {"return_logprobs": True})
            if "processed" not in stock.logprobs_mode:  # then FlashInfer may have drawn, and left the filters out
                processed = stock.apply_sampling_params(*args)
            self._check_tokens(ours, batch, processed, tokens[:, None], ours.num_sampled)
            return ours.sampled_token_ids.view(-1).clone(), processed

        with mock.patch.object(stock, "sample", with_our_tokens):
            self._check_outputs(ours, stock(logits, batch), batch)
        return ours

    def _verify(self, logits, batch, draft_logits):
        if not self.comparing:
            ours = self.ours[1](self._from_table(logits, batch), batch, draft_logits)
            self.seen.update(accepted=int((ours.num_sampled - 1).clamp(min=0).sum()))
            return ours
        logits, verify = self._random_logits(logits), rejection_sampler.rejection_sample
        drafts = batch.input_ids[batch.logits_indices].roll(-1).long()[:, None].clamp(min=0)
        logits.scatter_add_(1, drafts, 8 * (torch.rand(drafts.shape, generator=self.generator) < 0.7).to(logits))
        ours = self.ours[1](logits, batch, draft_logits)

        def with_our_tokens(processed, *args, **options):
            self._check_tokens(ours, batch, processed, *verify(processed, *args, **options))
            return ours.sampled_token_ids.clone(), ours.num_sampled.clamp(min=1)

        with mock.patch.object(rejection_sampler, "rejection_sample", with_our_tokens):
            self._check_outputs(ours, self.stock[1](logits, batch, draft_logits), batch)
        self.seen.update(accepted=int((ours.num_sampled - 1).clamp(min=0).sum()), rejected=int(ours.num_rejected.sum()))
        self.seen.update(with_draft_logits=draft_logits is not None)
        return ours

    def _check_tokens(self, ours, batch, processed, stock_tokens, stock_counts):
        sampler, inputs = self.stock[0], batch.input_ids[batch.logits_indices].tolist()
        for entry, slot in enumerate(batch.idx_mapping_np):
            first, tokens = int(batch.cu_num_logits[entry]), ours.sampled_token_ids[entry, : ours.num_sampled[entry]]
            traces = sampler.trace_replay_state
            if not len(tokens) or (traces is not None and traces.trace_len.np[slot]):
                continue
            assert tokens[:-1].tolist() == inputs[first + 1 : first + len(tokens)]
            assert processed[first : first + len(tokens)].gather(1, tokens[:, None]).isfinite().all()
            forced = processed[first : first + len(tokens)].max(1).values > 1e6  # how vLLM ends a thinking block
            assert torch.equal(tokens[forced], processed[first : first + len(tokens)].argmax(1)[forced])
            self.seen.update(forced=int(forced.sum()), forced_after_draft=int(forced[1:].sum()))
            if sampler.sampling_states.temperature.np[slot] == 0:
                assert tokens.tolist() == stock_tokens[entry, : stock_counts[entry]].tolist()
                self.seen.update(["greedy"])

    def _check_outputs(self, ours, stock, batch):
        for name in ("num_sampled", "num_rejected", "num_nans"):
            torch.testing.assert_close(getattr(ours, name), getattr(stock, name))
        assert ours.sampled_token_ids.shape == stock.sampled_token_ids.shape
        assert ours.sampled_token_ids.dtype == stock.sampled_token_ids.dtype
        counts, firsts = ours.num_sampled.tolist(), batch.cu_num_logits.tolist()
        states = self.stock[0].req_states
        resumed = states.prefill_len.np[batch.idx_mapping_np] > states.prompt_len.np[batch.idx_mapping_np]
        self.seen.update(steps=1, chunks=counts.count(0), resumed=int(resumed.sum()))

        assert (ours.logprobs_tensors is None) == (stock.logprobs_tensors is None)
        if ours.logprobs_tensors is not None:
            for entry, slot in enumerate(batch.idx_mapping_np):
                rows = slice(firsts[entry], firsts[entry] + counts[entry])
                self._check_logprobs(ours.logprobs_tensors, stock.logprobs_tensors, rows, slot)

        assert (ours.sampling_mask_tensors is None) == (stock.sampling_mask_tensors is None)
        if ours.sampling_mask_tensors is not None:
            got, expected = (out.sampling_mask_tensors.tolists(ours.num_sampled.cpu().numpy()) for out in (ours, stock))
            assert got.token_ids.tolist() == expected.token_ids.tolist()
            assert got.offsets.tolist() == expected.offsets.tolist()
            self.seen.update(["kept sets"])

    def _check_logprobs(self, ours, stock, rows, slot):
        """Compares the columns that the request asked for. Tokens that tie at -inf may come in any order."""
        assert ours.logprobs.shape == stock.logprobs.shape
        assert ours.cu_num_generated_tokens == stock.cu_num_generated_tokens
        named = self.stock[0].logprob_token_ids_state.num_token_ids.np[slot]
        asked = slice(1 + (named or self.stock[0].sampling_states.num_logprobs[slot]))
        if not asked.stop:
            return
        expected = stock.logprobs[rows, asked]
        torch.testing.assert_close(ours.logprobs[rows, asked], expected, atol=1e-4, rtol=1e-5)
        finite = expected.isfinite()
        assert torch.equal(ours.logprob_token_ids[rows, asked][finite], stock.logprob_token_ids[rows, asked][finite])
        torch.testing.assert_close(ours.selected_token_ranks[rows], stock.selected_token_ranks[rows])
        self.seen.update(["named" if named else "logprobs"])


class RecordingWorker(gpu_worker.Worker):
    """It has this sampler as an RL framework's worker would, and keeps the tokens that its rank goes on from."""

    def load_model(self, **options):
        super().load_model(**options)
        install(self)
        runner, self.tokens = self.model_runner, []
        sample = runner.sample

        def record(*args):
            output, *counts = sample(*args)
            self.tokens.append(output.sampled_token_ids.flatten().tolist())
            return output, *counts

        runner.sample = record

    def last_tokens(self, steps):
        return self.tokens[-steps:]

    def is_sharded(self):
        return self.model_runner.batch_sharder is not None


class Calling:
    """Stands for a sampler, but for its call."""

    def __init__(self, call, sampler):
        self._call, self._sampler = call, sampler

    def __call__(self, *args):
        return self._call(*args)

    def __getattr__(self, name):
        return getattr(self._sampler, name)


class SetLogits(LogitsProcessor):
    """A user's processor. `extra_args={"set": (stop, value)}` sets the logits of the tokens below `stop`."""

    def __init__(self, vllm_config, req_states):
        self._edits = {}

    def add_request(self, req_idx, sampling_params):
        self._edits[req_idx] = (sampling_params.extra_args or {}).get("set")
        return self._edits[req_idx] is not None

    def apply(self, logits, ctx):
        for row, slot in enumerate(ctx.expanded_idx_mapping.tolist()):
            if edit := self._edits.get(slot):
                logits[row, : edit[0]] = edit[1]
        return logits
