"""Alternates vLLM's own sampler, ours and a free one, which returns ready tensors, in one running engine.

Verifying drafts needs an engine of its own, with the n-gram drafter, and so do thinking tags. vLLM's sampler ignores
`extra_args`, so that workload sets ours with them against vLLM's without. Admission is the host's time in the sampler
over a step that admits the whole batch, less that of a step that admits nothing. A pause of the host spoils a round's
tokens a second, but not the engine's median step. The first engine also scores one chunk of a prompt, both ways.
"""

import gc
import itertools
import json
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import torch

from tests.benchmarks import in_engine
from tests.benchmarks.in_engine import FILTERS, PENALTIES
from tests.benchmarks.results import hardware
from tests.engines.vllm_engines import running, worker_of

DRAFTS = 3
THINK, STOP_THINKING = 7, 8
# For each: the settings of every request, and more of the first one.
WORKLOADS = {
    "top-k-top-p": (FILTERS, {}),
    "one-seeded": (FILTERS, {"seed": 1}),
    "penalties-logprobs": (FILTERS | PENALTIES | {"logprobs": 5}, {}),
    "greedy": ({"temperature": 0}, {}),
    "extra-args": (FILTERS | {"extra_args": {"dry_multiplier": 0.8, "typical_p": 0.9, "watermark_key": 1}}, {}),
    "thinking-budget": (FILTERS | {"thinking_token_budget": 32}, {}),
    "verify": (FILTERS, {}),
}
OWN_ENGINES = {"thinking-budget": "thinking", "verify": "drafts"}


def main(argv=None):
    options = in_engine.parse_options(__doc__, WORKLOADS, argv)
    with tempfile.TemporaryDirectory() as folder, (options.out / "vllm.jsonl").open("w") as results:
        in_engine.save_model(Path(folder), options)
        for kind, workloads in itertools.groupby(options.workloads, OWN_ENGINES.get):
            drafts = DRAFTS * (kind == "drafts")
            with running(folder, **engine_arguments(options, drafts, kind == "thinking")) as llm:
                board = worker_of(llm).board
                board.prepare(in_engine.realistic_logits(options, max(options.batches) * (1 + drafts)))
                if not results.tell():
                    time_prompts(board.engine, options, results)
                print(in_engine.HEADING)
                for workload, batch in itertools.product(workloads, options.batches):
                    if time.time() > options.started + options.budget:
                        print(f"the budget of {options.budget:g} s ended before the last result", file=sys.stderr)
                        return 1
                    sides = measure(llm, board, options, workload, batch)
                    in_engine.report(results, options, workload, batch, sides)
                    if not drafts:  # a step that admits verifies nothing, so there is none to compare it with
                        stock, ours = (sides[side]["admission_us"] for side in ("stock", "ours"))
                        print(f"{'':<26}admission, us: stock {stock:.0f}, ours {ours:.0f}")
                    medians = ", ".join(f"{side} {result['step_us']:.0f}" for side, result in sides.items())
                    print(f"{'':<26}the engine's median step, us: {medians}")
    return 0


def engine_arguments(options, drafts, thinks):
    length, rows = options.prompt_length + options.tokens + drafts, max(options.batches)
    arguments = {
        "worker_cls": "tests.engines.vllm_probe.Worker",
        "skip_tokenizer_init": True,
        "max_model_len": length,
        "max_num_seqs": rows,
        "compilation_config": {"mode": 0, "custom_ops": ["none"]},
    }
    if drafts:
        arguments["speculative_config"] = {"method": "ngram", "num_speculative_tokens": drafts, "prompt_lookup_max": 3}
    if thinks:
        arguments["reasoning_config"] = thinking_tags()
    if options.device == "cpu":
        arguments |= {"enforce_eager": True, "dtype": "float32", "block_size": 16, "kv_cache_memory_bytes": 2**24}
    else:
        sizes = [batch * (1 + drafts) for batch in options.batches]
        arguments["compilation_config"] |= {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": sizes}
        arguments["kv_cache_memory_bytes"] = 2**15 * (rows + 1) * (length + 64)  # a token takes 32 KiB
    return arguments | options.engine


def thinking_tags():
    """vLLM takes them as strings, but this model has no tokenizer."""
    from vllm.config import ReasoningConfig

    config = ReasoningConfig()
    config._reasoning_start_token_ids = [THINK]
    config._reasoning_end_token_ids = config._natural_reasoning_end_token_ids = [STOP_THINKING]
    return config


def time_prompts(engine, options, results):
    from vllm.v1.worker.gpu.sample.prompt_logprob import CHUNK_SIZE, compute_prompt_logprobs_with_chunking

    from trt_sampler.integrations.vllm import scores

    rows = CHUNK_SIZE if options.device == "cuda" else 1
    logits = in_engine.realistic_logits(options, rows).to(engine.device)
    tokens = torch.multinomial(logits.float().softmax(1), 1)[:, 0]
    sides = {"stock": compute_prompt_logprobs_with_chunking, "ours": partial(scores.of_prompt, engine)}
    for best in (0, 5, 20):
        times = {}
        for side, score in sides.items():
            call = partial(score, tokens, logits, lambda same: same, best, "raw_logprobs")
            call()  # compiles
            times[side] = {"gpu_us": in_engine.device_microseconds(call)}
        stock, ours = (times[side]["gpu_us"] for side in sides)
        print(f"{rows} rows of a prompt, best {best}, GPU us: stock {stock:.0f}, ours {ours:.0f}, {stock / ours:.1f}x")
        line = {"machine": hardware(options.device), "workload": "prompt-logprobs", "best": best, **times}
        print(json.dumps(line), file=results, flush=True)


def measure(llm, board, options, workload, batch):
    from vllm import SamplingParams

    of_all, of_first = WORKLOADS[workload]
    prompts = in_engine.prompts(options, batch)
    if workload == "thinking-budget":
        prompts = [[*prompt[:-1], THINK] for prompt in prompts]
    prompts = [{"prompt_token_ids": prompt} for prompt in prompts]
    common = of_all | {"max_tokens": options.tokens, "ignore_eos": True}
    settings = [SamplingParams(**common | ({} if row else of_first)) for row in range(batch)]
    sides = ("stock", "ours") if workload == "verify" else ("stock", "ours", "free")
    admissions, steps = ({side: [] for side in sides} for _ in range(2))

    def generate(side, profiles):
        gc.collect()  # or the last round's results are collected during this one
        board.start(side, batch * (1 + DRAFTS * (workload == "verify")), profiles)
        start = time.perf_counter()
        results = llm.generate(prompts, settings, use_tqdm=False)
        rate = sum(len(result.outputs[0].token_ids) for result in results) / (time.perf_counter() - start)
        if not profiles:
            admissions[side].append(board.admission_us - board.admitting_steps * median(board.host_us))
            steps[side] += [(end - begin) * 1e6 for begin, end in itertools.pairwise(board.starts)]
        return rate, board.host_us, board.gpu_us

    results = in_engine.alternate(sides, options.rounds, generate)
    for side, result in results.items():
        result |= {"admission_us": median(admissions[side]), "step_us": median(steps[side] or [0])}
    return results


if __name__ == "__main__":
    sys.exit(main())
