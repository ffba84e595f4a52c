"""The requests that cost a step the most, within the default limits of `Args`."""

from dataclasses import dataclass

import numpy as np
import torch

from tests.benchmarks.workloads import PENALISED, PROMPT, RL, TEMPERATURE, TOP_K_50, TOP_P
from trt_sampler import Request, TorchSampler
from trt_sampler.common.constants import MAX_MARKER, MAX_REPEAT, MAX_THINKING_FORCED, MAX_WATERMARK_CONTEXT

LIMITS = TorchSampler.Args
WIDEST_BEAM = 4
HOT = {"temperature": 100.0}  # makes a real row nearly flat, with its ties as they were
NEW_FILTERS = {
    "top-n-sigma": {"top_n_sigma": 1.0},
    "typical": {"typical_p": 0.9},
    "epsilon": {"epsilon_cutoff": 3e-4},
    "eta": {"eta_cutoff": 3e-4},
    "xtc": {"xtc_probability": 1.0},
}


@dataclass(frozen=True)
class Case:
    """history:   a name in `Material.histories`.
    row:       a pattern of `tests.cases`.
    in_output: whether the history must be the output. As the prompt it is far quicker to hand over.
    """

    name: str
    settings: dict
    history: str = "text"
    row: str = "real"
    in_output: bool = False

    def __str__(self):
        return " ".join([self.name, *(f"/{part}" for part in (self.history, self.row) if part not in ("text", "real"))])

    def request(self, params, tokens):
        return Request(PROMPT, params, output_ids=tokens) if self.in_output else Request(tokens, params)


class Material:
    """What the cases are made of, for the first real row.

    ranked: its tokens, the best first.
    absent: its least likely tokens, which are in no history but `random` and `distinct`.
    """

    def __init__(self, rows, length):
        rng, vocab, text = np.random.default_rng(0), rows.vocab, rows.histories(length)[0]
        ranked = rows.logits("real", 1)[0].argsort(descending=True, stable=True).cpu().numpy()
        self.length, self.vocab, self.ranked = length, vocab, ranked.tolist()
        self.best, self.absent = self.ranked[0], ranked[~np.isin(ranked, text)][::-1].tolist()
        broken = np.full(length, self.best)
        broken[length // 2] = self.ranked[1]
        self.histories = {
            "text": text,
            "random": rng.integers(vocab, size=length),
            "distinct": np.resize(ranked[: vocab - 64], length),
            "constant": np.full(length, self.best),
            "broken": broken,  # constant but for one token, so that every long comparison fails late
            "period-2": np.resize(ranked[:2], length),
            "periodic": np.resize(text[: length // 128], length),
            "fan": np.stack([np.resize(ranked, length // 2), broken[: length // 2]], 1).ravel(),  # all follow one token
        }

    def near_words(self, count, size):
        """Words that a constant history matches but for one token in their middle."""
        return [[self.best] * (size // 2) + [id_] + [self.best] * (size - size // 2 - 1) for id_ in self.absent[:count]]


def make_cases(material):
    """By the name of their family."""
    families = (penalties, ngrams, dry, decay, lists, filters, new_filters, scores, beams, loops, thinking, watermark)
    return {family.__name__: list(family(material)) for family in families}


def penalties(m):
    raising = {**PENALISED, "repetition_penalty": 0.8, "frequency_penalty": -1e-3, "presence_penalty": -0.5}
    strong = {**PENALISED, "repetition_penalty": 2.0, "frequency_penalty": 2.0, "presence_penalty": 2.0}
    for name, draw in {"top-k": TOP_K_50, "top-p": TOP_P}.items():
        yield Case(f"lowering, {name}", draw | PENALISED)
        yield Case(f"strong, {name}", draw | strong, "distinct")
        yield Case(f"raising, {name}", draw | raising)
        yield Case(f"raising, {name}", draw | raising, "distinct")
    yield Case("strong, top-k", TOP_K_50 | strong)
    yield Case("lowering, top-k", TOP_K_50 | PENALISED, "constant")
    yield Case("lowering, top-k", TOP_K_50 | PENALISED, row="flat")
    yield Case("lowering, temperature", TEMPERATURE | PENALISED)
    yield Case("lowering, RL", RL | PENALISED)
    yield Case("of the output", TOP_K_50 | PENALISED | {"prompt_ignore_length": None}, in_output=True)
    for window in (64, m.length // 2):
        yield Case(f"window {window}", TOP_K_50 | PENALISED | {"penalty_last_n": window})


def ngrams(m):
    long = m.length // 4
    for size, histories in {
        1: ("text", "distinct"),
        2: ("text", "fan"),
        4: ("text", "random", "constant"),
        64: ("constant", "period-2", "periodic"),
        MAX_REPEAT: ("random", "constant", "broken", "periodic"),
    }.items():
        for history in histories:
            yield Case(f"size {size}", TOP_K_50 | {"no_repeat_ngram_size": size}, history)
    yield Case("size 4, top-p", TOP_P | {"no_repeat_ngram_size": 4})
    yield Case("size 4, window", TOP_K_50 | {"no_repeat_ngram_size": 4, "no_repeat_ngram_window": long})


def dry(m):
    usual = TOP_K_50 | {"dry_multiplier": 0.8}
    for history in ("text", "constant", "period-2", "periodic"):
        yield Case("usual", usual, history)
    for history in ("constant", "broken", "periodic"):
        yield Case("base 1.0001", usual | {"dry_base": 1.0001}, history)
    yield Case("allowed 1", usual | {"dry_allowed_length": 1}, "fan")
    yield Case("top-p", TOP_P | {"dry_multiplier": 0.8})
    breakers = m.near_words(LIMITS.max_bad_words, LIMITS.max_word_tokens // LIMITS.max_bad_words)
    yield Case("most breakers", usual | {"dry_breaker_ids": breakers}, "constant")
    yield Case("most breakers, base 1.0001", usual | {"dry_breaker_ids": breakers, "dry_base": 1.0001}, "constant")
    longest = m.near_words(LIMITS.max_word_tokens // MAX_MARKER, MAX_MARKER)
    yield Case("longest breakers", usual | {"dry_breaker_ids": longest}, "constant")


def decay(m):
    settings = {"top_p_decay": 0.9999, "top_p_min": 0.5, "top_p_reset_ids": m.absent[: LIMITS.max_stop_words]}
    yield Case("most reset ids", TOP_K_50 | settings, in_output=True)


def lists(m):
    tokens, greedy = LIMITS.max_word_tokens, {"top_k": 1}
    for field, most in (("bad_token_ids", LIMITS.max_bad_words), ("stop_token_ids", LIMITS.max_stop_words)):
        kind = field.partition("_")[0]
        yield Case(f"most {kind} words", greedy | {field: m.near_words(most, tokens // most)}, "constant")
        yield Case(f"longest {kind} word", greedy | {field: m.near_words(1, tokens)}, "constant")
    prefix = [m.best] * (tokens // LIMITS.max_bad_words - 1)
    matching = [[*prefix, id_] for id_ in m.ranked[: LIMITS.max_bad_words]]
    yield Case("bad words that all match", TOP_K_50 | {"bad_token_ids": matching}, "constant")
    early = {"min_tokens": 64, "stop_token_ids": m.ranked[: LIMITS.max_stop_words]}
    yield Case("min_tokens, most stops", TOP_K_50 | early)
    biases = {"logit_bias": dict.fromkeys(m.ranked[: LIMITS.max_logit_bias], -5.0)}
    yield Case("most biases", TOP_K_50 | biases)
    yield Case("most biases, penalties, top-p", TOP_P | PENALISED | biases)
    yield Case("embedding bias", TOP_P | {"embedding_bias": torch.linspace(-1, 1, m.vocab)})
    yield Case("one allowed id", TOP_K_50 | {"allowed_token_ids": m.absent[:1]})
    yield Case("most forced ids", TOP_K_50 | {"forced_token_ids": [m.best] * LIMITS.max_forced_tokens})


def filters(m):
    huge = TOP_P | {"top_k": m.vocab // 2}
    for row in ("flat", "tied", "narrow", "clustered"):
        yield Case("top-k 50", TOP_K_50, row=row)
    for row in ("flat", "narrow"):
        yield Case("top-p", TOP_P, row=row)
    for row in ("real", "flat", "narrow"):
        yield Case("huge top-k", huge, row=row)
    yield Case("top-k 2048", TOP_P | {"top_k": 2048})
    yield Case("huge top-k, hot", huge | HOT)
    yield Case("tiny top-p, hot", HOT | {"top_p": 1e-3})
    yield Case("huge top-k, min-p, whole row's top-p", huge | HOT | {"min_p": 0.5, "top_p": 0.3, "top_p_base": "row"})


def new_filters(m):
    every = {name: value for settings in NEW_FILTERS.values() for name, value in settings.items()}
    loose = {"top_n_sigma": 20.0, "epsilon_cutoff": 1e-7, "eta_cutoff": 1e-7, "xtc_threshold": 1 / m.vocab}
    for name, settings in NEW_FILTERS.items():
        wide = {field: value for field, value in loose.items() if field in settings or field == f"{name}_threshold"}
        yield Case(name, TEMPERATURE | settings, row="flat")
        yield Case(f"wide {name}, hot", HOT | settings | wide)
    yield Case("all", TOP_P | every | {"temperature_last": True})
    yield Case("all wide, hot", TOP_P | HOT | every | loose | {"top_k": m.vocab // 2})


def scores(m):
    most = {"logprobs": LIMITS.max_logprobs, "logprob_token_ids": m.absent[: LIMITS.max_logprob_token_ids]}
    for row in ("real", "flat", "narrow"):
        yield Case("most logprobs", TOP_K_50 | most, row=row)
        yield Case("RL, most logprobs", RL | most, row=row)
    yield Case("RL, most logprobs, hot", RL | HOT | most)
    yield Case("most logprobs, penalties, top-p", TOP_P | PENALISED | most | {"return_entropy": True})


def beams(_):
    search = {"use_beam_search": True, "n": WIDEST_BEAM}
    yield Case("width 1, penalties", search | {"n": 1} | PENALISED)
    yield Case(f"width {WIDEST_BEAM}", search)
    yield Case(f"width {WIDEST_BEAM}, penalties", search | PENALISED)
    yield Case(f"width {WIDEST_BEAM}, n-gram", search | {"no_repeat_ngram_size": 4})


def loops(m):
    def case(name, history, least, most, count):
        detection = {"min_pattern_size": least, "max_pattern_size": most, "min_count": count}
        return Case(name, {"top_k": 1, "repetition_detection": detection}, history, in_output=True)

    yield case("any size", "random", 8, m.length, 2)
    yield case("long sizes", "broken", m.length // 4 + 8, m.length, 2)
    yield case("high count", "broken", 1, m.length, m.length // 2 + 16)


def thinking(m):
    def tags(start, end):
        return TOP_K_50 | {"thinking_token_budget": 2 * m.length, "thinking_start_ids": start, "thinking_end_ids": end}

    yield Case("no tag in sight", tags(m.absent[:1], m.absent[1:2]))
    longest = tags(*m.near_words(2, MAX_MARKER))
    yield Case("longest tags", longest, "constant")
    forced = {"thinking_forced_ids": m.near_words(1, MAX_THINKING_FORCED - 1)[0] + m.absent[1:2]}
    spent = tags([m.ranked[1]], m.absent[1:2]) | forced | {"thinking_token_budget": 0}
    yield Case("forcing the longest end", spent, "broken")


def watermark(_):
    key = {"watermark_key": 1}
    yield Case("usual", TOP_K_50 | key, in_output=True)
    longest = key | {"watermark_context": MAX_WATERMARK_CONTEXT}
    yield Case("longest context", TOP_K_50 | longest, "constant", in_output=True)
    yield Case("longest context, top-p", TOP_P | longest, "random", "flat", in_output=True)
