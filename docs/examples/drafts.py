"""The ways to give drafts that docs/speculation.md describes, on a table of logits that stands in for a model."""

import torch

from trt_sampler import Request, SamplingParams, TorchSampler
from trt_sampler.speculative import SpecWorkerBase

table = torch.eye(8).roll(1, 1) * 20  # row t holds the logits after token t

# The sampler draws two drafts, and verifies them.
worker = SpecWorkerBase(TorchSampler.Args(vocab_size=8, max_draft_len=2, device="cpu"))
request = Request([0], SamplingParams(temperature=0.8))
worker.sampler.add_request(request)
slots = torch.tensor(request.slots, dtype=torch.int32)

latest = torch.tensor([0], dtype=torch.int32)
first, _ = worker.sample_draft_tokens(table[latest], slots)
second, _ = worker.sample_draft_tokens(table[first], slots, first[:, None])
drafts = torch.stack([first, second], dim=1)

target_logits = table[torch.stack([latest, first, second], dim=1)]  # [batch, drafts + 1, vocab]
tokens, counts = worker.sample_and_accept_draft_tokens(target_logits, slots, drafts)
assert (tokens.tolist(), counts.tolist()) == ([[1, 2, 3]], [3])

# A request that has just had its prefill, beside one with drafts.
context, generation = Request([4]), Request([0])
for request in (context, generation):
    worker.sampler.add_request(request)
slots = torch.tensor([*context.slots, *generation.slots], dtype=torch.int32)
drafts = torch.tensor([[-1, -1], [1, 2]])
tokens, counts = worker.sample_and_accept_draft_tokens(table[[4, 0, 1, 2]], slots, drafts, num_contexts=1)
assert tokens.tolist() == [[5, -1, -1], [1, 2, 3]]

# A drafter with its own vocabulary.
worker = SpecWorkerBase(TorchSampler.Args(vocab_size=8, max_draft_len=2, device="cpu"), draft_to_target=[1, 4, 6])
request = Request([0])
worker.sampler.add_request(request)
slots = torch.tensor(request.slots, dtype=torch.int32)
draft, _ = worker.sample_draft_tokens(torch.tensor([[0.0, 5.0, 1.0]]), slots)
assert draft.tolist() == [4]


# Drafts of your own.
def model(prefixes):
    return table[[prefix[-1] for prefix in prefixes]]


sampler = TorchSampler(TorchSampler.Args(vocab_size=8, max_draft_len=3, device="cpu"))
request = Request([0], SamplingParams(temperature=0.8, seed=1))
sampler.add_request(request)

request.draft_ids = [1, 2, 7]
sampler.update_requests(sampler.sample_async([request], model(request.row_prefixes())))
assert request.outputs[0].token_ids == [1, 2, 3]
assert request.accepted_drafts == [0, 1]  # the drafts whose KV entries stay

# A tree.
request.draft_ids, request.draft_parents = [6, 4, 5], [-1, -1, 1]
sampler.update_requests(sampler.sample_async([request], model(request.row_prefixes())))
assert request.outputs[0].token_ids == [1, 2, 3, 4, 5, 6]
assert request.accepted_drafts == [1, 2]
