"""How often the watermark is found in a real model's answers, how often in text that has none, and how often
marked answers repeat.

python -m tests.benchmarks.detection [--model NAME] [--device cuda] [--texts 48] [--keys 200]
"""

import argparse
import itertools
import random
import statistics
from pathlib import Path

from trt_sampler import SamplingParams
from trt_sampler.cli.parser import DEFAULT_MODEL
from trt_sampler.executor import Executor, load_model, load_tokenizer
from trt_sampler.watermark import detect

LENGTHS = (50, 100, 200)
REPEAT_LENGTHS = (25, 50)
LEVELS = (1e-2, 1e-4, 1e-6)
ALARM_LEVELS = (1e-1, 1e-2, 1e-3, 1e-4)
SETTINGS = {
    "T 1.0, top-k 50": {"temperature": 1.0, "top_k": 50},
    "T 0.7, top-k 50, top-p 0.9": {"temperature": 0.7, "top_k": 50, "top_p": 0.9},
    "T 0.3, top-k 50": {"temperature": 0.3, "top_k": 50},
}
_TASKS = ("Write a long story about {}.", "Write an essay about {}.", "Explain in detail the history of {}.")
_TOPICS = (
    "lighthouses",
    "bread",
    "the bicycle",
    "volcanoes",
    "chess",
    "honey bees",
    "the printing press",
    "deserts",
    "jazz",
    "bridges",
    "vaccines",
    "the moon",
    "libraries",
    "sailing",
    "coffee",
    "railways",
)


def write(executor, settings, keys):
    """An answer for each key, where None leaves it unmarked. The model may end it early."""
    prompts = itertools.cycle([task.format(topic) for topic in _TOPICS for task in _TASKS])
    generations = [
        executor.submit(next(prompts), SamplingParams(**settings, watermark_key=key, seed=at, max_tokens=max(LENGTHS)))
        for at, key in enumerate(keys)
    ]
    executor.finish()
    return [generation.completions[0] for generation in generations]


def report_repeats(executor, name, settings, count):
    """For a few prompts, `count` answers each: the share of pairs that are equal over their first tokens."""
    rng = random.Random(0)
    for marked in (False, True):
        answers = []
        for task, topic in zip(_TASKS, _TOPICS, strict=False):
            key = rng.getrandbits(64) if marked else None
            params = SamplingParams(**settings, watermark_key=key, n=count, seed=0, max_tokens=max(REPEAT_LENGTHS))
            answers.append(executor.submit(task.format(topic), params))
        executor.finish()
        pairs = [pair for each in answers for pair in itertools.combinations(each.completions, 2)]
        shares = (statistics.mean(a.token_ids[:n] == b.token_ids[:n] for a, b in pairs) for n in REPEAT_LENGTHS)
        print_row(name, "marked" if marked else "unmarked", len(pairs), *(f"{share:.1%}" for share in shares))


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def report_marked(name, texts, keys):
    for length in LENGTHS:
        found = [detect(ids[:length], key=key) for ids, key in zip(texts, keys, strict=True) if len(ids) >= length]
        if found:
            rates = (f"{statistics.mean(each.p_value < level for each in found):.0%}" for level in LEVELS)
            median = statistics.median(each.log10_p_value for each in found)
            print_row(name, length, len(found), *rates, f"1e{median:.0f}")


def report_unmarked(name, texts, rng, num_keys):
    """Each text is tested with keys of its own, so that all tests are independent."""
    for length in LENGTHS:
        beginnings = [ids[:length] for ids in texts if len(ids) >= length]
        found = [detect(ids, key=rng.getrandbits(64)).p_value for ids in beginnings for _ in range(num_keys)]
        if found:
            rates = (f"{statistics.mean(p_value < level for p_value in found):.3%}" for level in ALARM_LEVELS)
            print_row(name, length, len(found), *rates)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--texts", type=int, default=48, help="for each setting")
    parser.add_argument("--keys", type=int, default=200, help="for each unmarked text")
    args = parser.parse_args(argv)
    rng, tokenizer = random.Random(0), load_tokenizer(args.model)
    executor = Executor(load_model(args.model, args.device), tokenizer, max_num_sequences=min(args.texts, 64))

    def tokenized(text):
        return tokenizer.encode(text, add_special_tokens=False, verbose=False)

    print_row("settings", "tokens", "texts", *(f"p < {level:g}" for level in LEVELS), "median p")
    for name, settings in SETTINGS.items():
        keys = [rng.getrandbits(64) for _ in range(args.texts)]
        report_marked(name, [tokenized(each.text) for each in write(executor, settings, keys)], keys)

    print_row("settings", "answers", "pairs", *(f"equal for {length} tokens" for length in REPEAT_LENGTHS))
    for name, settings in SETTINGS.items():
        report_repeats(executor, name, settings, max(args.texts // len(_TASKS), 2))

    print_row("unmarked text", "tokens", "tests", *(f"p < {level:g}" for level in ALARM_LEVELS))
    answers = write(executor, SETTINGS["T 0.7, top-k 50, top-p 0.9"], [None] * args.texts)
    report_unmarked("the model's", [tokenized(each.text) for each in answers], rng, args.keys)
    licence, size = tokenized((Path(__file__).parents[2] / "LICENSE").read_text()), max(LENGTHS)
    passages = [licence[at : at + size] for at in range(0, len(licence), size)]
    report_unmarked("the Apache licence", passages, rng, args.keys * args.texts // len(passages))


if __name__ == "__main__":
    main()
