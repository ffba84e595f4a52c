"""Many short sequences through the worker, from a target and a drafter that see only the last token."""

import torch

from tests.backends.twins import slots_of
from tests.support import add, make_sampler
from trt_sampler.speculative import SpecWorkerBase

_SMALL = {
    "max_seq_len": 16,
    "max_logit_bias": 0,
    "max_stop_words": 1,
    "max_bad_words": 0,
    "max_word_tokens": 0,
}


def speculate(device, rule, target, draft, count, *, depth, length, with_probs=False, **settings):
    """Returns the tokens [count, length], and the tokens that each sequence's first step emitted [count].

    `target` and `draft` are logits [vocab, vocab], by last token. The prompt is [0].
    """
    size = min(count, 8192)
    sampler = make_sampler(len(target), device, max_num_sequences=size, max_draft_len=depth, acceptance=rule, **_SMALL)
    worker, target, draft = SpecWorkerBase(sampler), target.to(device), draft.to(device)
    tokens, firsts = [], []
    for seed in range(count // size):
        request = add(sampler, n=size, seed=seed, max_tokens=length, **{"temperature": 1.0, **settings})
        slots = slots_of(sampler, [request])
        last, steps = torch.zeros_like(slots), []
        while sum(int((emitted >= 0).sum()) for emitted in steps) < size * length:
            emitted, counts = one_step(worker, slots, last, target, draft, depth, with_probs)
            assert counts.any(), "sequences ended early"
            last = emitted.gather(1, (counts.long()[:, None] - 1).clamp(min=0))[:, 0].clamp(min=0)
            steps.append(emitted)
        sampler.cancel(request)
        padded = torch.cat(steps, 1)
        tokens.append(padded[padded >= 0].view(size, length))
        firsts.append((steps[0] >= 0).sum(1))
    return torch.cat(tokens).long().cpu(), torch.cat(firsts).cpu()


def one_step(worker, slots, last, target, draft, depth, with_probs=False, out=None):
    """Drafts and verifies. It makes no sync, so a graph can hold it."""
    inputs, rows = last[:, None], []
    for _ in range(depth):
        logits = draft.index_select(0, inputs[:, -1])
        token, probs = worker.sample_draft_tokens(logits, slots, inputs[:, 1:], return_probs=with_probs)
        inputs = torch.cat([inputs, token[:, None]], 1)
        rows.append(probs if with_probs else logits)
    given = {"draft_probs" if with_probs else "draft_logits": torch.stack(rows, 1)}
    logits = target.index_select(0, inputs.flatten())
    return worker.sample_and_accept_draft_tokens(logits, slots, inputs[:, 1:], out=out, **given)
