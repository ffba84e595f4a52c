"""Seeded generators of logits rows and of settings, for tests and benchmarks."""

import math

import torch

from trt_sampler import SamplingParams


def _real(noise, generator):
    """Like a language model's row: a wide bulk, and a head of up to 200 tokens that follows a power law."""
    rows, vocab = noise.shape
    places = torch.arange(min(200, vocab))
    head = (torch.randint(vocab, (rows, 1), generator=generator) + places * 7919) % vocab
    return (2 * noise).scatter_(1, head, 17 - 2 * places.log1p() + noise[:, : len(places)] / 2)


def _few(noise, generator, count, value):
    """Zeros, with `value` at up to `count` places a row."""
    places = torch.randint(noise.shape[1], (len(noise), count), generator=generator)
    return torch.zeros_like(noise).scatter_(1, places, value)


def _allowed(noise, generator, count):
    return noise.where(_few(noise, generator, count, 1.0).bool(), -math.inf)


_PATTERNS = {
    "peaked": lambda noise, generator: noise + _few(noise, generator, 3, 20.0),
    "real": _real,
    "flat": lambda noise, _: torch.full_like(noise, 1.5),
    "narrow": lambda noise, _: 3 + noise / 100,
    "tied": lambda noise, _: noise.round().clamp(max=2),
    "clustered": lambda noise, _: noise / 4 - 2 * torch.arange(1, noise.shape[1] + 1).log(),
    "mostly_banned": lambda noise, generator: _allowed(noise, generator, 40),
    "one_allowed": lambda noise, generator: _allowed(noise, generator, 1),
    "negative": lambda noise, _: 3 * noise - 100,
    "signed_zeros": lambda noise, _: (0 * noise).where(noise.abs() > 1, -2),
}
PATTERNS = tuple(_PATTERNS)
DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def make_logits(pattern, rows, vocab, dtype=torch.float32, seed=0):
    """[rows, vocab] on the CPU. Every row has a finite logit, and none has a NaN or +inf."""
    generator = torch.Generator().manual_seed(seed)
    return _PATTERNS[pattern](torch.randn(rows, vocab, generator=generator), generator).to(dtype)


def make_bitmask(rows, vocab, seed=0):
    """Allows about half of the tokens, in xgrammar's layout."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-(2**31), 2**31, (rows, (vocab + 31) // 32), generator=generator).int()


def random_params(rng, vocab, *, ids=None, max_samples=1, max_beams=0, **fixed):
    """A mix of all settings, within the default limits of `Args`.

    rng:         a `random.Random`.
    ids:         what biases, bans and stops choose among. Give the likely tokens, or they rarely matter.
    max_samples: above 1, some requests get `n` and `best_of`.
    max_beams:   above 0, the request is a beam search of at most this width.
    fixed:       fields of `SamplingParams` to set outright.
    """
    ids = range(vocab) if ids is None else ids
    fields = _history_fields(rng, vocab, ids)
    fields |= _beam_fields(rng, max_beams) if max_beams else _draw_fields(rng, ids, max_samples)
    fields |= fixed
    if fields.get("min_tokens") and fields["max_tokens"]:
        fields["min_tokens"] = min(fields["min_tokens"], fields["max_tokens"])
    return marked_unless_greedy(fields)


def marked_unless_greedy(fields):
    """A greedy request refuses a watermark's key."""
    unmarked = SamplingParams(**fields | {"watermark_key": None})
    return unmarked if unmarked.greedy else SamplingParams(**fields)


def _some(rng, chance, **options):
    """Each field with this chance, and with one of its options."""
    return {name: rng.choice(values) for name, values in options.items() if rng.random() < chance}


def _words(rng, ids):
    return [rng.choices(ids, k=rng.randint(1, 3)) for _ in range(rng.randint(1, 4))]


def _history_fields(rng, vocab, ids):
    fields = _some(
        rng,
        0.3,
        repetition_penalty=[0.8, 1.3, 2.0],
        presence_penalty=[-0.5, 0.7],
        frequency_penalty=[-0.2, 0.4],
        prompt_ignore_length=[0, 2, 1000],
        logit_bias=[{id_: rng.choice([-math.inf, -3.0, 0.5, 4.0]) for id_ in rng.choices(ids, k=4)}],
        bad_token_ids=[_words(rng, ids)],
        no_repeat_ngram_size=[1, 2, 3],
        stop_token_ids=[_words(rng, ids)],
        min_tokens=[1, 3],
        min_tokens_banned_ids=[rng.choices(ids, k=2)],
        end_id=[rng.choice(ids), rng.choices(ids, k=3)],
        logprobs=[0, 1, 5, 20],
        logprob_token_ids=[rng.choices(ids, k=3)],
        prompt_logprobs=[0, 2],
        penalty_last_n=[0, 1, 4],
        no_repeat_ngram_window=[2, 5],
    )
    if rng.random() < 0.2:
        fields |= {"dry_multiplier": rng.choice([0.8, 5.0]), "dry_allowed_length": rng.choice([1, 1, 2])}
        fields |= _some(rng, 0.4, dry_base=[1.0, 3.0], dry_penalty_last_n=[3, 8], dry_breaker_ids=[_words(rng, ids)])
    fields |= _some(rng, 0.1, ignore_eos=[True], allowed_token_ids=[rng.choices(ids, k=30)])
    if rng.random() < 0.1:
        generator = torch.Generator().manual_seed(rng.getrandbits(32))
        fields["embedding_bias"] = torch.randn(vocab, generator=generator)
    return fields | {"max_tokens": rng.randint(1, 10)}


def _draw_fields(rng, ids, max_samples):
    fields = _some(
        rng,
        0.5,
        temperature=[0.0, 0.3, 0.7, 1.0, 1.0, 1.6],
        top_k=[1, 2, 5, 50, 50, 300, 1500, 3000],
        top_p=[0.1, 0.6, 0.9, 0.95, 0.999],
        logprobs_mode=["raw", "tempered", "processed"],
    )
    fields |= _some(rng, 0.3, top_p_base=["top_k", "row"])
    fields |= _some(rng, 0.2, min_p=[0.001, 0.05, 0.4], return_entropy=[True], return_kept_ids=[True])
    if rng.random() < 0.15:
        fields |= {"top_p_decay": 0.83, "top_p_min": 0.31, "top_p_reset_ids": rng.choices(ids, k=2)}
    fields |= _some(
        rng,
        0.1,
        top_n_sigma=[0.5, 1.7, 6.0],
        typical_p=[0.21, 0.87],
        epsilon_cutoff=[3e-4, 0.07],
        eta_cutoff=[2e-3, 0.3],
        xtc_probability=[0.5, 1.0],
        xtc_threshold=[0.003],
        temperature_last=[True],
        watermark_key=[rng.getrandbits(64)],
        forced_token_ids=[rng.choices(ids, k=2)],
        repetition_detection=[{"max_pattern_size": 3, "min_count": 2}],
    )
    fields["watermark_context"] = rng.randint(1, 4)
    if rng.random() < 0.15:
        fields |= _thinking_fields(rng, ids)
    if max_samples > 1 and rng.random() < 0.25:
        best_of = rng.randint(2, max_samples)
        fields |= {"temperature": 0.9, "n": rng.randint(1, best_of), "best_of": best_of}
    return fields | {"seed": rng.getrandbits(64)}


def _thinking_fields(rng, ids):
    start = [rng.choice(ids)]
    others = [id_ for id_ in ids if id_ != start[0]]
    if not others:
        return {}
    end = rng.choices(others, k=rng.randint(1, 2))
    fields = {"thinking_token_budget": rng.randint(0, 4), "thinking_start_ids": start, "thinking_end_ids": end}
    if rng.random() < 0.6:  # opens a block, which few rows would by chance
        fields["forced_token_ids"] = start
    return fields | _some(rng, 0.5, thinking_forced_ids=[[rng.choice(others), *end]], thinking_exit_ids=[others[-2:]])


def _beam_fields(rng, max_beams):
    width = rng.randint(1, max_beams)
    return {"use_beam_search": True, "n": rng.randint(1, width), "best_of": width} | _some(
        rng,
        0.4,
        length_penalty=[-0.5, 0.7, 1.0, 2.0],
        early_stopping=[True, "never"],
        beam_search_diversity_rate=[-0.25, 0.5],
        beam_width_array=[[rng.randint(1, width) for _ in range(3)]],
    )
