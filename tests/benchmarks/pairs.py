"""Records what a real target and a real drafter say along the target's own answers, and replays it.

    python -m tests.benchmarks.pairs [FILE]

Models with random weights accept no drafts. So a benchmark runs such models at their full cost, and then puts these
logits in the place of theirs. The logits do not follow the tokens drawn, but a draft stands as often as it would.
"""

import sys
from pathlib import Path

import torch

PATH = Path("build/pairs.pt")
MODELS = {"target": "HuggingFaceTB/SmolLM2-360M-Instruct", "drafter": "HuggingFaceTB/SmolLM2-135M-Instruct"}
QUESTIONS = (
    "How does a bicycle's gear make climbing easier?",
    "Tell a short story about a night porter.",
    "Write a Python function that counts the words of a file, and explain it.",
    "A tank fills at 12 litres a minute and leaks 3. When does it hold 180 litres? Show each step.",
    "Write a letter that asks a library to waive a fine.",
    "What are the merits of trains and of buses?",
    "How do I make a mushroom risotto?",
    "Why did the printing press matter so much?",
    "Write a SQL query for each month's total sales, and explain it.",
    "Plan three days of walking in the mountains.",
    "Write a shell script that deletes logs older than a week.",
    "What makes the tides?",
    "Solve 5x - 4 = 2x + 11, and check the result.",
    "Give me ten tips for sleeping better.",
    "Write a JavaScript class for a queue.",
    "Why does bread go stale?",
)
ANSWER_TOKENS = 144
RANKS = 128  # of a row that are kept


@torch.inference_mode()
def record(path):
    """Saves, for each role, the best logprobs and their ids at every position of the answers, one after another."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODELS["target"], padding_side="left")
    target, drafter = (AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in MODELS.values())
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    torch.manual_seed(0)
    sampling = {"do_sample": True, "temperature": 1.0, "top_p": 0.95, "top_k": 0, "max_new_tokens": ANSWER_TOKENS}
    out = target.generate(**prompts, **sampling, output_logits=True, return_dict_in_generate=True)

    answers = out.sequences[:, -len(out.logits) :]
    mask = torch.cat([prompts.attention_mask, torch.ones_like(answers[:, 1:])], 1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    drafted = drafter(out.sequences[:, :-1], mask, positions, logits_to_keep=len(out.logits), use_cache=False).logits
    is_answer = (answers == tokenizer.eos_token_id).cumsum(1) == 0
    logits = {"target": torch.stack(out.logits, 1), "drafter": drafted}
    best = {role: rows[is_answer].log_softmax(-1).topk(RANKS) for role, rows in logits.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save({role: (each.values.half(), each.indices.to(torch.uint16)) for role, each in best.items()}, path)


def recorded(path):
    """The path, once it has a recording. Making one takes a few minutes of a CPU, and downloads both models."""
    if not path.exists():
        print(f"recording {path}", file=sys.stderr)
        record(path)
    return path


class Replay:
    """One role's recording as whole rows of bf16 logits, `rows[place]`, at any size of vocabulary.

    Past its recorded ranks a row falls by the power law that gives it its true mass, in one order for both roles.
    """

    def __init__(self, path, role, vocab_size, device):
        best, ids = (part.to(device) for part in torch.load(path)[role])
        best, ids = best.float(), ids.long() % vocab_size
        ranks = torch.randperm(vocab_size, generator=torch.Generator().manual_seed(0)).to(device) + 1
        falls, powers = -(ranks / RANKS).log1p(), torch.linspace(1, 4, 61, device=device)
        masses = best[:, -1:] + (powers[:, None] * falls).logsumexp(1)
        missing = (1 - best.exp().sum(1, keepdim=True)).clamp(min=1e-9).log()
        power = powers[(masses - missing).abs().argmin(1)]
        rows = torch.addcmul(best[:, -1:], power[:, None], falls).scatter_(1, ids, best)
        self.rows = rows.sub_(best[:, :1]).bfloat16()

    def __len__(self):
        return len(self.rows)

    def at(self, places, out=None):
        """The rows at these places, which wrap around. Both roles must use the same place for one token."""
        return torch.index_select(self.rows, 0, places % len(self), out=out)


if __name__ == "__main__":
    record(Path(sys.argv[1]) if sys.argv[1:] else PATH)
