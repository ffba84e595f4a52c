"""`EngineSampler` on an engine's own tensors: plain steps, extra settings and drafts. See docs/own-state.md."""

import torch

from trt_sampler import SamplingParams
from trt_sampler.engine import ChainDrafts, EngineSampler, EngineState

device = "cuda" if torch.cuda.is_available() else "cpu"


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=device)


# Slot 0 is greedy, and its presence penalty makes it avoid the token that it has just drawn.
sampler = EngineSampler(vocab_size=8, max_slots=2, max_drafts=2, device=device)
state = EngineState(
    temperature=torch.tensor([0.0, 0.8], device=device),
    top_k=ints([0, 3]),
    seeds=torch.tensor([11, 12], device=device),
    presence_penalty=torch.tensor([5.0, 0.0], device=device),
    output_counts=torch.zeros(2, 8, dtype=torch.int32, device=device),
)
binding = sampler.bind(state)

logits = torch.arange(8.0, device=device).repeat(2, 1)
slots, lengths = ints([1, 0]), ints([4, 9])  # the batch's slots, and how many tokens each already has
out = sampler.step(binding, logits, slots=slots, lengths=lengths, logprobs=2)
assert out.tokens[1].tolist() == [7]

state.output_counts[slots, out.tokens[:, 0]] += 1  # the engine keeps the counts itself
out = sampler.step(binding, logits, slots=slots, lengths=lengths + 1)
assert out.tokens[1].tolist() == [6]

# Extra settings: a thinking budget.
reasoner = EngineSampler(vocab_size=8, max_slots=2, max_seq_len=4, device=device)
extras = reasoner.make_extras()
history = EngineState(temperature=torch.zeros(2, device=device), tokens=ints([[1, 7, 7, 0], [1, 7, 7, 0]]))
with_extras = reasoner.bind(history, extras)

budget = SamplingParams(thinking_token_budget=2, thinking_start_ids=[1], thinking_end_ids=[2])
extras.set(0, budget, prompt_length=1)
assert reasoner.step(with_extras, logits, lengths=ints([3, 3])).tokens.tolist() == [[2], [7]]

extras.clear(0)  # the slot's next request has none
assert reasoner.step(with_extras, logits, lengths=ints([3, 3])).tokens.tolist() == [[7], [7]]

# Verifying the engine's drafts.
counting = 20 * torch.eye(8, device=device).roll(1, 1)  # row t holds the logits after token t
input_ids = ints([0, 1, 5, 3])  # slot 0 is at token 0, with the drafts 1 and 5; slot 1 is at token 3, with none
drafts = ChainDrafts(first_rows=ints([0, 3, 4]), input_ids=input_ids)
out = sampler.step(binding, counting[input_ids], lengths=ints([12, 6]), drafts=drafts)
assert out.tokens.tolist() == [[1, 2, -1], [4, -1, -1]]

# Letting the sampler draw the drafts.
slots, lengths, chain = ints([1]), ints([12]), [ints([0])]  # slot 1 has 12 tokens, of which the last is 0
for depth in range(2):
    draft = sampler.draft(binding, counting[chain[-1]], depth=depth, slots=slots, lengths=lengths + depth)
    chain.append(draft.int())
drafts = ChainDrafts(first_rows=ints([0, 3]), input_ids=torch.cat(chain))
out = sampler.step(binding, counting[drafts.input_ids], slots=slots, lengths=lengths + 2, drafts=drafts)
assert out.tokens.tolist() == [[1, 2, 3]]
