"""A small GRPO run, and how far the trainer's logprobs are from the sampler's.

`python -m tests.rl.grpo` prints the table in docs/rl.md.
"""

import tempfile

import datasets
import torch
import transformers as hf
import trl

from tests.support import MODEL
from trt_sampler.integrations.trl import GRPOTrainer

PROMPTS = ["The capital of France is", "Once upon a time", "def add(a, b):", "In 1969, the first"]


def reward_length(completions, **_):
    return [float(len(set(text))) for text in completions]


def make_trainer(model, tokenizer, prompts, folder, *, kind=GRPOTrainer, arguments=None, **settings):
    defaults = {"num_generations": 4, "per_device_train_batch_size": 4 * len(prompts), "max_completion_length": 8}
    quiet = {"report_to": "none", "save_strategy": "no", "logging_steps": 1, "disable_tqdm": True, "bf16": False}
    config = trl.GRPOConfig(folder, use_cpu=model.device.type == "cpu", **defaults | quiet | settings)
    dataset = datasets.Dataset.from_dict({"prompt": prompts})
    return kind(model, reward_length, config, dataset, processing_class=tokenizer, **arguments or {})


def score(trainer, batch):
    """The trainer's logprobs and entropies, as its loss takes them."""
    ids, mask = (torch.cat([batch[f"prompt_{name}"], batch[f"completion_{name}"]], 1) for name in ("ids", "mask"))
    length, sets = batch["completion_ids"].shape[1], batch.get("sampling_mask")
    return trainer._get_per_token_logps_and_entropies(
        trainer.model, ids, mask, length, compute_entropy=True, sampling_mask=sets
    )[:2]


def generate_batch(trainer):
    trainer.model.eval()
    return trainer._generate_and_score_completions([dict(row) for row in trainer.train_dataset for _ in range(4)])


@torch.no_grad()
def gaps(trainer, batch):
    """For each token, the absolute difference between the trainer's logprob and the sampler's."""
    return (score(trainer, batch)[0] - batch["sampling_per_token_logps"])[batch["completion_mask"] != 0].abs()


def main():
    tokenizer = hf.AutoTokenizer.from_pretrained(MODEL)
    print("| model | filter | sets that overflowed | without replay: mean | max | with replay: mean | max |")
    for dtype in (torch.float32, torch.bfloat16):
        model = hf.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
        for name, value in (("top_k", 50), ("top_p", 0.95), ("top_p", 0.8), ("top_p", 1.0)):
            with tempfile.TemporaryDirectory() as folder:
                trainer = make_trainer(model, tokenizer, PROMPTS, folder, max_completion_length=64, **{name: value})
                batch = generate_batch(trainer)
            without, replayed = gaps(trainer, {**batch, "sampling_mask": None}), gaps(trainer, batch)
            (overflow,) = trainer._metrics["eval"]["trt_sampler/overflow_ratio"]
            figures = " | ".join(f"{gap.mean():.2g} | {gap.max():.2g}" for gap in (without, replayed))
            print(f"| {dtype} | {name}={value} | {overflow:.0%} | {figures} | ({len(without)} tokens)", flush=True)


if __name__ == "__main__":
    main()
