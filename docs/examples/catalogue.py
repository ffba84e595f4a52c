"""Beam search within a catalogue of items, each of which is a short sequence of tokens. See docs/beams.md.

Each beam walks a trie, and the bitmask allows the children of its node. With 32 tokens, a row of the bitmask is one
int32. The stand-in model never reorders its cache, and reads it through the cache indirection.
"""

import torch

from trt_sampler import Request, SamplingParams, TorchSampler

VOCAB, WIDTH, DEPTH = 32, 4, 3
catalogue = {(1, 4, 7), (1, 4, 8), (1, 5, 9), (2, 4, 7), (2, 6, 3), (3, 6, 8)}
children = {}
for item in catalogue:
    for depth in range(DEPTH):
        children.setdefault(item[:depth], set()).add(item[depth])

torch.manual_seed(0)
embedding, head = torch.randn(VOCAB, 16), torch.randn(16, VOCAB)
cache = torch.zeros(WIDTH, 1 + DEPTH, 16)  # [row, position]

sampler = TorchSampler(TorchSampler.Args(vocab_size=VOCAB, max_beam_width=WIDTH, device="cpu"))
request = Request([0], SamplingParams(use_beam_search=True, n=WIDTH, max_tokens=DEPTH))
sampler.add_request(request)

tokens, nodes, position = torch.tensor([0]), [()], 0
while not request.finished:
    cache[: len(tokens), position] = embedding[tokens]
    rows = sampler.get_cache_indirection(request).clamp(min=0)  # a dead beam may read any row
    logits = cache[rows, torch.arange(position + 1)].mean(1) @ head

    words = [[sum(1 << token for token in children.get(node, ()))] for node in nodes]
    state = sampler.sample_async([request], logits, bitmask=torch.tensor(words).int())
    sampler.update_requests(state)

    tokens, position = state.new_tokens, position + 1
    steps = zip(request.beam_parents, tokens.tolist(), strict=True)
    nodes = [None if parent < 0 else (*nodes[parent], token) for parent, token in steps]

items = [tuple(output.token_ids) for output in request.outputs]
assert len(set(items)) == WIDTH
assert set(items) <= catalogue
