"""Saves real logits for the benchmarks: bf16 rows from a model's own sampled answers."""

import argparse
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPTS = (
    "Explain how a hash table handles collisions.",
    "Write a short story about a lighthouse keeper.",
    "Write a Python function that merges two sorted lists.",
    "What should I cook with rice, eggs and spinach?",
)


def main(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=16, help=f"rows from each of the {len(PROMPTS)} answers")
    options = parser.parse_args(argv)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    torch.manual_seed(0)
    rows = []
    for prompt in PROMPTS:
        if tokenizer.chat_template:
            chat = [{"role": "user", "content": prompt}]
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        answer = model.generate(
            **tokenizer(prompt, return_tensors="pt"),
            do_sample=True,
            min_new_tokens=options.tokens,
            max_new_tokens=options.tokens,
            output_logits=True,
            return_dict_in_generate=True,
        )
        rows += answer.logits
    logits = torch.cat(rows).bfloat16()
    options.file.parent.mkdir(parents=True, exist_ok=True)
    torch.save(logits, options.file)
    print(f"{options.file}: {len(logits)} rows of {logits.shape[1]:,} logits")


if __name__ == "__main__":
    main(sys.argv[1:])
