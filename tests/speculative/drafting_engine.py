"""A small engine that drafts with `EngineSampler`, and the exact distribution of what it must generate.

Both models see only the last token: each is a table of logits [vocab, vocab]. Every prompt is [0].
"""

import itertools
from dataclasses import dataclass

import numpy as np
import torch

from trt_sampler.common.bitmask import pack_bitmask
from trt_sampler.engine import ChainDrafts, EngineSampler, EngineState


@dataclass(frozen=True)
class Case:
    """allowed: bool [vocab, vocab], a grammar by the last token, which the drafter does not know.
    cut:     maps the drafts [B, D] to how many of each row's the engine keeps.
    """

    target: torch.Tensor
    drafter: torch.Tensor
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    presence_penalty: float = 0.0
    allowed: np.ndarray | None = None
    cut: object = None

    def next_token(self, output):
        """The target's distribution after these tokens, without any of the package's code."""
        last = [0, *output][-1]
        logits = self.target[last].double().numpy().copy()
        logits[list(set(output))] -= self.presence_penalty
        if self.allowed is not None:
            logits[~self.allowed[last]] = -np.inf
        order = np.argsort(-logits, kind="stable")[: self.top_k or None]
        weights = np.exp((logits[order] - logits.max()) / self.temperature)
        weights *= weights.cumsum() - weights < self.top_p * weights.sum()
        return np.bincount(order, weights / weights.sum(), len(logits))

    def exact(self, length):
        """The probability of every output of this length."""
        vocab = len(self.target)
        probs = np.ones(1)
        for done in range(length):
            outputs = itertools.product(range(vocab), repeat=done)
            rows = [
                p * self.next_token(list(out)) if p else np.zeros(vocab) for p, out in zip(probs, outputs, strict=True)
            ]
            probs = np.concatenate(rows)
        return probs


class DraftingEngine:
    def __init__(self, case, size, depth, device, must_repeat=False, **options):
        self.case, self.size, self.depth, self.vocab = case, size, depth, len(case.target)
        self.sampler = EngineSampler(vocab_size=self.vocab, max_slots=size, max_drafts=depth, device=device, **options)
        self.target, self.drafter = case.target.to(device), case.drafter.to(device)
        self.slots = torch.arange(size, device=device)
        settings = ("temperature", "top_k", "top_p", "presence_penalty")
        self.state = EngineState(
            **{name: torch.full((size,), getattr(case, name), device=device) for name in settings if name != "top_k"},
            top_k=torch.full((size,), case.top_k, dtype=torch.int32, device=device),
            must_repeat=torch.full((size,), must_repeat, dtype=torch.int32, device=device),
            seeds=self.slots.clone(),
            output_counts=torch.zeros(size, self.vocab, dtype=torch.int32, device=device),
        )
        self.binding = self.sampler.bind(self.state)
        if case.allowed is not None:
            self.allowed = torch.from_numpy(case.allowed).to(device)
            self.bitmasks = torch.from_numpy(np.stack(list(map(pack_bitmask, case.allowed)))).to(device)

    def generate(self, length, drafting=True):
        """A new request in every slot. Returns their tokens [B, length], and how many the first step emitted."""
        self.state.output_counts.zero_()
        tokens = self.slots.new_zeros(self.size, 1 + length + self.depth + 1)
        lengths, firsts = torch.ones_like(self.slots), None
        while (running := (lengths <= length).nonzero()[:, 0]).numel():
            out = self.step(running, tokens[running, lengths[running] - 1], lengths[running], self.depth * drafting)
            assert not out.errors.any()
            entries, places = (out.tokens >= 0).nonzero().T
            slots, emitted = running[entries], out.tokens[entries, places]
            tokens[slots, lengths[slots] + places] = emitted
            self.state.output_counts.index_put_((slots, emitted), torch.ones_like(emitted).int(), accumulate=True)
            lengths[running] += out.counts
            firsts = out.counts if firsts is None else firsts
        self.state.seeds.add_(self.size)
        return tokens[:, 1 : 1 + length], firsts

    def step(self, slots, last, lengths, depth):
        inputs = last[:, None]
        for at in range(depth):
            logits = self.drafter[inputs[:, -1]]
            draft = self.sampler.draft(self.binding, logits, depth=at, slots=slots, lengths=lengths + at)
            inputs = torch.cat([inputs, draft[:, None]], 1)
        kept = torch.full_like(slots, depth) if self.case.cut is None else self.case.cut(inputs[:, 1:])
        is_row = torch.arange(depth + 1, device=slots.device) <= kept[:, None]
        ids, bitmask = inputs.clone(), None
        if self.case.allowed is not None:  # as engines do, it withdraws a draft that the grammar forbids
            ids[:, 1:].masked_fill_(~self.allowed[inputs[:, :-1], inputs[:, 1:]], -1)
            bitmask = self.bitmasks[inputs[is_row]]
        first_rows = torch.nn.functional.pad((kept + 1).cumsum(0), (1, 0)).int()
        drafts = ChainDrafts(first_rows=first_rows, input_ids=ids[is_row].int()) if kept.any() else None
        logits = self.target[inputs[is_row]]
        return self.sampler.step(
            self.binding, logits, slots=slots, lengths=lengths + kept, drafts=drafts, bitmask=bitmask
        )


def count_outputs(engine, length, rounds):
    """How often each output came, in the order of `Case.exact`."""
    places = engine.vocab ** torch.arange(length, device=engine.slots.device).flip(0)
    numbers = ((engine.generate(length)[0] * places).sum(1) for _ in range(rounds))
    return sum(each.bincount(minlength=engine.vocab**length) for each in numbers).cpu()


def _logits(vocab, seed, scale=1.0):
    return torch.randn(vocab, vocab, generator=torch.Generator().manual_seed(seed)) * scale


def _beyond_the_proposal():
    """Of the target's three likely tokens, the drafter ranks the last behind its best 64."""
    target, drafter = _logits(70, 3) / 2 - 6, _logits(70, 4) / 4
    target[:, [0, 1, 69]] += 6
    drafter[:, :2] += 4
    drafter[:, 69] -= 3
    return Case(target, drafter)


_TARGET = _logits(4, 1, 0.7)
_DRAFTER = _TARGET + _logits(4, 2, 0.7)
# Each case with the length of its outputs.
CASES = {
    "filters and a penalty": (Case(_TARGET, _DRAFTER, temperature=0.8, top_k=3, top_p=0.9, presence_penalty=0.8), 3),
    "an unsure drafter, whose scale moves": (Case(_TARGET * 2, _DRAFTER / 2), 3),
    "a grammar that withdraws drafts": (Case(_TARGET, _DRAFTER, allowed=(np.eye(4) + np.eye(4)[::-1]) == 0), 3),
    "a chain that is cut by what was drawn": (Case(_TARGET, _DRAFTER, cut=lambda ids: (ids < 2).cumprod(1).sum(1)), 3),
    "a truncated distribution": (_beyond_the_proposal(), 2),
}
