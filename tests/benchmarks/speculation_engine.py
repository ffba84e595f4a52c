"""One vLLM engine of the speculation benchmark: an EAGLE head and its target, with recorded logits for theirs."""

import os
import tempfile
import time
from contextlib import contextmanager
from unittest import mock

import torch
from transformers import LlamaConfig
from vllm import SamplingParams
from vllm.v1.worker import gpu_worker

from tests.benchmarks.in_engine import LLAMA_8B, sizes_of
from tests.benchmarks.pairs import Replay
from tests.engines import vllm_engines
from trt_sampler.integrations import plug_in
from trt_sampler.integrations import vllm as ours

_SMALL = (2048, 128, 64, 1, 4, 1)
_BEST = {"draft_sample_method": "probabilistic", "rejection_sample_method": "block"}
_PROMPT_TAIL = [6, 7, 8]


class _Replaying:
    """A worker whose models' logits are overwritten. A prompt's first token is where its request starts.

    counts: for each step that had drafts, the tokens that each request got.
    """

    def load_model(self, **options):
        super().load_model(**options)
        runner, path, self.counts = self.model_runner, self.vllm_config.additional_config["pairs"], []
        target, drafter = (Replay(path, role, runner.vocab_size, self.device) for role in ("target", "drafter"))
        self.places = min(len(target), runner.vocab_size)
        torch.cuda.empty_cache()  # other engines share the GPU
        speculator, sample, sample_draft = runner.speculator, runner.sample, runner.speculator.sample_draft

        def replacing(head, replay, slots, positions):
            places = runner.req_states.all_token_ids.gpu[slots, 0] + positions
            return lambda *args: replay.at(places, out=head(*args))

        target_head, drafter_head = runner.model_state.compute_sample_logits, speculator.compute_draft_logits

        def replaying_sample(hidden, batch, grammar):
            rows = batch.expanded_idx_mapping, batch.positions[batch.logits_indices]
            runner.model_state.compute_sample_logits = replacing(target_head, target, *rows)
            output, counts, rejected = sample(hidden, batch, grammar)
            runner.model_state.compute_sample_logits = target_head
            if batch.num_draft_tokens:
                self.counts.append(counts)
            return output, counts, rejected

        def replaying_draft(hidden, positions, slots, *args, **kwargs):
            speculator.compute_draft_logits = replacing(drafter_head, drafter, slots, positions)
            return sample_draft(hidden, positions, slots, *args, **kwargs)

        runner.sample, speculator.sample_draft = replaying_sample, replaying_draft


class StockWorker(_Replaying, gpu_worker.Worker):
    pass


class OurWorker(_Replaying, ours.Worker):
    pass


@contextmanager
def running(way, drafts, device, pairs, batches, tokens, is_small, **speculative):
    """Gives an `LLM` with room for the largest of the batches, at so many tokens a request."""
    shape = dict(sizes_of(_SMALL if is_small else LLAMA_8B), architectures=["LlamaForCausalLM"])
    rows, length = max(batches), 1 + len(_PROMPT_TAIL) + tokens + 2 * (1 + drafts)
    token_bytes = (1 + shape["num_hidden_layers"]) * shape["hidden_size"]  # bf16 keys and values, a quarter as wide
    options = {
        "worker_cls": f"{__name__}.{'StockWorker' if way in ('default', 'best') else 'OurWorker'}",
        "additional_config": {"pairs": str(pairs)},
        "skip_tokenizer_init": True,
        "dtype": "bfloat16",
        "max_model_len": length,
        "max_num_seqs": rows,
        "max_num_batched_tokens": max(2 * rows * (1 + drafts), length),
        "block_size": 16,
        "kv_cache_memory_bytes": token_bytes * (rows + 1) * (length + 16),
        "compilation_config": {"mode": 0, "custom_ops": ["none"]},
        "enforce_eager": device == "cpu",
    }
    if device == "cuda":  # a batch shrinks as its requests finish
        sizes = {rows, *(size for size in (1, 2, 4, 8, 16, 24, 32, 48, 64, 96) if size < rows)}
        captured = sorted({size * width for size in sizes for width in (1, 1 + drafts)})
        options["compilation_config"] |= {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": captured}
    variables = {plug_in.ENGINE_DRAFTS: str(int(way == "verifying"))}
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, variables):
        LlamaConfig(**shape).save_pretrained(f"{folder}/target")
        LlamaConfig(**shape | {"num_hidden_layers": 1}).save_pretrained(f"{folder}/head")
        head = {"method": "eagle", "model": f"{folder}/head", "attention_backend": "TRITON_ATTN", **speculative}
        options["speculative_config"] = head | {"num_speculative_tokens": drafts} | (_BEST if way == "best" else {})
        with vllm_engines.running(f"{folder}/target", **options) as llm:
            yield llm


def warm_up(llm, requests, batch, tokens):
    """The batch shrinks through many sizes, so that Triton compiles nothing later."""
    prompts = [{"prompt_token_ids": [row, *_PROMPT_TAIL]} for row in range(batch)]
    for settings in requests:
        lengths = [min(3 + row % 29, tokens) for row in range(batch)]
        each = [SamplingParams(**settings, max_tokens=length, ignore_eos=True) for length in lengths]
        llm.generate(prompts, each, use_tqdm=False)


def measure(llm, settings, batch, tokens, rounds):
    """The requests start at places that are spread evenly over the recording, and so are the same in every way."""
    worker, count = vllm_engines.worker_of(llm), batch * rounds
    prompts = [{"prompt_token_ids": [worker.places * row // count, *_PROMPT_TAIL]} for row in range(count)]
    params = SamplingParams(**settings, max_tokens=tokens, ignore_eos=True)
    worker.counts.clear()
    start = time.perf_counter()
    results = [each for at in range(rounds) for each in llm.generate(prompts[at::rounds], params, use_tqdm=False)]
    seconds = time.perf_counter() - start
    if short := [each.outputs[0] for each in results if len(each.outputs[0].token_ids) < tokens]:
        raise RuntimeError(f"{len(short)} requests ended early: {short[0].finish_reason}, {short[0].stop_reason}")
    counts = torch.cat(worker.counts).double()
    return {
        "tokens_a_second": count * tokens / seconds,
        "tokens_a_step": counts.mean().item(),
        "error": (counts.std() / counts.mean()).item() / len(counts) ** 0.5,
    }
