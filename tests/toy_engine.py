"""The state that an engine such as vLLM keeps, built from `SamplingParams`, and random requests to fill it with."""

from dataclasses import dataclass, field, replace
from itertools import accumulate

import torch

from tests.cases import marked_unless_greedy
from trt_sampler import SamplingParams
from trt_sampler.common.bitmask import pack_bitmask
from trt_sampler.engine import EXTRA_SETTINGS, ChainDrafts, EngineState
from trt_sampler.features.top_p import round_down
from trt_sampler.params import as_ids

MAX_SEQ_LEN = 4096
_PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")


@dataclass
class Entry:
    params: SamplingParams
    prompt: list[int]
    output: list[int] = field(default_factory=list)
    drafts: list[int] = field(default_factory=list)


def random_entry(rng, vocab, ids, max_drafts=0, history=12):
    """It has only the settings that an engine has. `ids` are the likely tokens."""

    def some(chance, **options):
        return {name: rng.choice(values) for name, values in options.items() if rng.random() < chance}

    fields = {"temperature": rng.choice([0.0, 0.4, 1.0, 1.0, 1.5]), "seed": rng.getrandbits(63)}
    fields |= some(0.5, top_k=[1, 3, 50, 50, 300, 1500, 3000], top_p=[0.125, 0.625, 0.9375])
    fields |= some(
        0.4, repetition_penalty=[0.8, 1.3, 2.0, 50.0], frequency_penalty=[-0.2, 0.4], presence_penalty=[0.7, 30.0]
    )
    fields |= some(
        0.2,
        min_p=[0.001, 0.3],
        logit_bias=[{id_: rng.choice([-3.0, 0.5, 4.0]) for id_ in rng.choices(ids, k=4)}],
        allowed_token_ids=[rng.choices(ids, k=6)],
        bad_token_ids=[[rng.choices(ids, k=rng.randint(1, 3)) for _ in range(5)]],
        logprob_token_ids=[rng.choices(range(vocab), k=2)],
    )
    if rng.random() < 0.25:
        fields |= {"min_tokens": rng.randint(1, 2 * history), "min_tokens_banned_ids": rng.choices(ids, k=8)}
    prompt, output = (rng.choices(ids, k=rng.randint(least, history)) for least in (1, 0))
    return Entry(SamplingParams(**fields), prompt, output, rng.choices(ids[:3], k=rng.randint(0, max_drafts)))


def with_random_extras(rng, entry, ids):
    """Gives three entries in four some extra settings. Few `ids` make repeats and thinking blocks common."""
    if rng.random() < 0.25:
        return entry
    start, end = [ids[0]], rng.choice([[ids[1]], [ids[1], ids[2]], [ids[1], ids[1], ids[2]]])
    thinking = {"thinking_token_budget": rng.randint(0, 5), "thinking_start_ids": start, "thinking_end_ids": end}
    dry = {"dry_multiplier": rng.choice([0.8, 5.0]), "dry_allowed_length": rng.choice([1, 1, 2])}
    choices = [
        {"penalty_last_n": rng.choice([0, 1, 4])},
        {"prompt_ignore_length": rng.choice([0, 2])},
        dry | rng.choice([{}, {"dry_penalty_last_n": 6}, {"dry_breaker_ids": [ids[3], rng.choices(ids, k=2)]}]),
        {"no_repeat_ngram_size": rng.randint(1, 3), "no_repeat_ngram_window": rng.choice([None, 3, 7])},
        {"forced_token_ids": rng.choices(ids[:3], k=len(entry.output) + rng.randint(0, 2))},
        thinking | rng.choice([{}, {"thinking_forced_ids": [ids[3], *end]}, {"thinking_exit_ids": [ids[3]]}]),
        {"watermark_key": rng.getrandbits(64), "watermark_context": rng.randint(1, 4)},
        {"top_n_sigma": rng.choice([0.5, 1.7, 6.0])},
        {"typical_p": rng.choice([0.21, 0.87])},
        {"epsilon_cutoff": rng.choice([3e-4, 0.07])},
        {"eta_cutoff": rng.choice([2e-3, 0.3])},
        {"xtc_probability": rng.choice([0.5, 1.0]), "xtc_threshold": rng.choice([0.003, 0.1])},
        {"temperature_last": True},
        {"top_p_base": rng.choice(["top_k", "row"])},
    ]
    fields = {name: value for choice in rng.sample(choices, rng.randint(1, 4)) for name, value in choice.items()}
    return replace(entry, params=marked_unless_greedy(vars(entry.params) | fields))


def extras_of(entries, sampler):
    """None if no entry has extra settings. Penalties are among them only where the state's counts will not do."""
    extras = None
    for slot, entry in enumerate(entries):
        fields = {name: getattr(entry.params, name) for name in EXTRA_SETTINGS}
        if fields["penalty_last_n"] is None and fields["prompt_ignore_length"] is None:
            fields |= dict.fromkeys(_PENALTIES)
        if (params := SamplingParams(temperature=1.0, **fields)) != SamplingParams(temperature=1.0):
            extras = extras or sampler.make_extras()
            extras.set(slot, params, prompt_length=len(entry.prompt))
    return extras


def state_of(entries, vocab, device="cpu"):
    """Entry i is in slot i."""

    def vector(read, dtype=torch.int32):
        return torch.tensor([read(entry.params) for entry in entries], dtype=dtype, device=device)

    def table(rows, dtype=torch.int32):
        width = max([1, *map(len, rows)])
        return torch.tensor([[*row, *[0] * (width - len(row))] for row in rows], dtype=dtype, device=device)

    def listed(name, count, read):
        return {name: table([read(entry.params) for entry in entries]), count: vector(lambda p: len(read(p)))}

    def occurrences(tokens):
        return torch.tensor(tokens, dtype=torch.int64).bincount(minlength=vocab)

    words = [list(map(as_ids, entry.params.bad_token_ids or ())) for entry in entries]
    in_prompt = [torch.from_numpy(pack_bitmask(occurrences(entry.prompt).numpy() > 0)) for entry in entries]
    return EngineState(
        temperature=vector(lambda p: p.temperature or 0, torch.float32),
        top_k=vector(lambda p: p.top_k or vocab),
        top_p=vector(lambda p: round_down(p.top_p or 1), torch.float32),
        min_p=vector(lambda p: p.min_p or 0, torch.float32),
        seeds=vector(lambda p: p.seed or 0, torch.int64),
        repetition_penalty=vector(lambda p: p.repetition_penalty or 1, torch.float32),
        frequency_penalty=vector(lambda p: p.frequency_penalty or 0, torch.float32),
        presence_penalty=vector(lambda p: p.presence_penalty or 0, torch.float32),
        output_counts=torch.stack([occurrences(entry.output) for entry in entries]).to(device, torch.int32),
        prompt_bitmask=torch.stack(in_prompt).to(device),
        **listed("bias_ids", "num_biases", lambda p: list(p.logit_bias or ())),
        biases=table([list((entry.params.logit_bias or {}).values()) for entry in entries], torch.float32),
        **listed("allowed_ids", "num_allowed", lambda p: p.allowed_token_ids or ()),
        **listed("early_ids", "num_early_ids", lambda p: as_ids(p.min_tokens_banned_ids)),
        min_lengths=table([[len(entry.prompt) + (entry.params.min_tokens or 0)] for entry in entries])[:, 0],
        early_ids_yield=vector(lambda p: 1),
        bad_tokens=table([[token for word in each for token in word] for each in words]),
        bad_offsets=table([list(accumulate(map(len, each), initial=0)) for each in words]),
        num_bad_words=vector(lambda p: len(p.bad_token_ids or ())),
        tokens=table([entry.prompt + entry.output for entry in entries]),
        **listed("named_ids", "num_named", lambda p: p.logprob_token_ids or ()),
    )


def run(sampler, entries, logits, *, order=None, draft_logits=None, state=None, extras=None, **options):
    """One step of the entries in this order. `state` holds fields to replace, and `extras` outlast the step."""
    device, order = sampler.device, range(len(entries)) if order is None else order
    batch = [entries[slot] for slot in order]
    given = {name: value if value is None else value.to(device) for name, value in (state or {}).items()}
    state = replace(state_of(entries, sampler.vocab_size, device), **given)
    binding = sampler.bind(state, extras or extras_of(entries, sampler))
    drafts = None
    if sampler.max_drafts:
        ids = [token for entry in batch for token in (0, *entry.drafts)]
        drafts = ChainDrafts(
            first_rows=torch.tensor(list(accumulate((1 + len(entry.drafts) for entry in batch), initial=0)))
            .int()
            .to(device),
            input_ids=torch.tensor(ids[::-1], dtype=torch.int32, device=device),
            input_indices=torch.arange(len(ids), device=device).flip(0),
            logits=None if draft_logits is None else draft_logits.to(device),
        )
    lengths = [len(entry.prompt) + len(entry.output) + len(entry.drafts) for entry in batch]
    options = {"slots": torch.tensor(order), "lengths": torch.tensor(lengths, dtype=torch.int32), **options}
    options = {name: value.to(device) if isinstance(value, torch.Tensor) else value for name, value in options.items()}
    return sampler.step(binding, torch.as_tensor(logits).to(device), drafts=drafts, **options)


def shown(out, entries):
    """What an engine reads of the outputs, for each of the step's entries."""
    results, row, width = [], 0, out.tokens.shape[1]
    parts = {name: getattr(out, name).cpu() for name in out.__slots__ if getattr(out, name) is not None}
    for at, entry in enumerate(entries):
        count = int(parts["counts"][at])
        result = {name: parts[name][at].tolist() for name in ("tokens", "counts", "rejected")}
        for name in parts.keys() & {"logprob_ids", "logprobs", "ranks"}:
            result[name] = parts[name][row : row + count].tolist()
        if "kept_counts" in parts:
            result["kept_counts"] = parts["kept_counts"][at * width : (at + 1) * width].tolist()
            result["kept"] = [_kept(parts, place) for place in range(at * width, at * width + count)]
        results.append(result)
        row += 1 + len(entry.drafts)
    return results


def _kept(parts, place):
    count = int(parts["kept_counts"][place])
    if count <= parts["kept_ids"].shape[1]:
        return parts["kept_ids"][place, :count].tolist()
    return (parts["kept_masks"][place, :, None] >> torch.arange(8) & 1).flatten().nonzero()[:, 0].tolist()
