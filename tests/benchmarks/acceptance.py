"""Measures the tokens that a step emits under each acceptance rule, on a real pair of models.

python -m tests.benchmarks.acceptance
"""

import argparse
from collections import Counter

import numpy as np
import torch

from trt_sampler import SamplingParams
from trt_sampler.executor import CachedModel, Executor, load_model, load_tokenizer
from trt_sampler.speculative.drafters import DraftModel

RULES = ("strict", "rejection", "block", "relaxed")
PROMPTS = (
    "The city council met on Tuesday to",
    "To make a good loaf of bread, you",
    "She opened the letter and",
    "Scientists who study the deep ocean have",
    "The home team was behind at half time, but",
    "In the early nineteenth century, the",
    "The main problem with this software is",
    "Shares of the company fell after",
)


def measure(executor, sequences, tokens, temperature):
    """Each sequence's emitted tokens and steps, counting only steps that verified a full draft."""
    depth = executor.sampler.args.max_draft_len
    for seed in range(sequences):
        params = SamplingParams(temperature=temperature, seed=seed, max_tokens=tokens, ignore_eos=True)
        executor.submit(PROMPTS[seed % len(PROMPTS)], params)
    lengths, emitted, steps = Counter(), Counter(), Counter()
    for generation in executor.run():
        before, lengths[generation] = lengths[generation], generation.request.outputs[0].num_tokens
        if before + depth < tokens:
            emitted[generation] += lengths[generation] - before
            steps[generation] += 1
    return np.array(list(emitted.values())), np.array(list(steps.values()))


def ratio_with_error(emitted, steps):
    """Steps of one sequence are correlated, so the standard error treats each sequence as one observation."""
    ratio = emitted.sum() / steps.sum()
    return ratio, (emitted - ratio * steps).std(ddof=1) / np.sqrt(len(steps)) / steps.mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--draft-model", default="distilbert/distilgpt2")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rules", nargs="+", choices=RULES, default=RULES)
    parser.add_argument("--drafts", type=int, default=3)
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--sequences", type=int, default=96)
    parser.add_argument("--tokens", type=int, default=64)
    args = parser.parse_args()

    target, draft = (load_model(name, args.device, torch.float32) for name in (args.model, args.draft_model))
    tokenizer = load_tokenizer(args.model)
    print("| rule | tokens a step | standard error | steps |\n|---|---|---|---|")
    for rule in args.rules:
        executor = Executor(
            target,
            tokenizer,
            drafter=DraftModel(CachedModel(draft)),
            acceptance=rule,
            max_draft_len=args.drafts,
            max_num_sequences=args.sequences,
        )
        emitted, steps = measure(executor, args.sequences, args.tokens, args.temperature)
        ratio, error = ratio_with_error(emitted, steps)
        print(f"| {rule} | {ratio:.2f} | {error:.2f} | {steps.sum()} |", flush=True)


if __name__ == "__main__":
    main()
