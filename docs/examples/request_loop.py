"""Each call that docs/engine.md describes, on a table of logits that stands in for a model."""

from dataclasses import replace

import torch

from trt_sampler import FinishReason, Request, SamplingParams, StepInputs, TorchSampler

device = "cuda" if torch.cuda.is_available() else "cpu"
sampler = TorchSampler(TorchSampler.Args(vocab_size=100, max_num_sequences=4, max_seq_len=64, device=device))
bigram = torch.randn(100, 100, device=device)  # row t holds the logits after token t
params = SamplingParams(temperature=0.8, top_p=0.95, seed=0, max_tokens=8)


def start(output_ids=None, **changes):
    request = Request([1, 2, 3], replace(params, **changes), output_ids=output_ids)
    sampler.add_request(request)
    return request


def model(request):
    return bigram[[prefix[-1] for prefix in request.row_prefixes()]]


def finish(request):
    while not request.finished:
        sampler.update_requests(sampler.sample_async([request], model(request)))
    return request.outputs[0].token_ids


expected = finish(start())  # the seed gives these tokens in every part below

# Rows in your own order: a chunk of a prefill takes no row, and three samples share one.
chunked, forked = start(), start(n=3)
sampler.update_requests(sampler.sample_async([chunked, forked], bigram[[2, 3]], logits_rows=[-1, 1, 1, 1]))
assert [output.num_tokens for output in chunked.outputs + forked.outputs] == [0, 1, 1, 1]
sampler.cancel(chunked)
sampler.cancel(forked)

# Overlapping steps.
request = start()
state = sampler.sample_async([request], model(request))
while not request.finished:
    logits = bigram[state.new_tokens]  # the next forward pass
    earlier, state = state, sampler.sample_async([request], logits)
    sampler.update_requests(earlier)
sampler.update_requests(state)
assert request.outputs[0].token_ids == expected

# Changing a running request. The step in flight keeps the old settings.
request = start(n=2)
sampler.update_requests(sampler.sample_async([request], model(request)))
sampler.stop(request, 1)
state = sampler.sample_async([request], model(request))
sampler.update_params(request, replace(request.params, allowed_token_ids=[7], max_tokens=4))
sampler.update_requests(state)
assert finish(request) == [*expected[:2], 7, 7]
assert (request.outputs[1].num_tokens, request.outputs[1].finish_reason) == (1, FinishReason.STOP_WORDS)

# After an exception.
request = start()
sampler.sample_async([request], model(request))  # the state is lost
sampler.drain()
assert finish(request) == expected

# Preemption.
request = start()
sampler.update_requests(sampler.sample_async([request], model(request)))
sampler.preempt(request)
sampler.add_request(request)
assert finish(request) == expected

# Rebuilding a request from its tokens. With n > 1, each sample has a list.
assert finish(start(output_ids=expected[:5])) == expected
pair = start(n=2)
finish(pair)
rebuilt = start(output_ids=[output.token_ids[:5] for output in pair.outputs], n=2)
finish(rebuilt)
assert rebuilt.outputs[1].token_ids == pair.outputs[1].token_ids


# A logits processor.
def only_even(token_ids, logits):
    logits[1::2] = -torch.inf
    return logits


request = Request([1], params, logits_processors=[only_even])
sampler.add_request(request)
assert all(token % 2 == 0 for token in finish(request))

# Prompt logprobs.
request = Request([1, 2, 3], SamplingParams(prompt_logprobs=2))
sampler.score_prompt(request, bigram[request.prompt_ids])
print(request.prompt_logprobs, request.prompt_top_logprobs)

# The tensor-level step.
request = start()
slots = torch.tensor([*request.slots, -1], dtype=torch.int32, device=device)  # -1 is padding
batch, out = StepInputs(logits=bigram[[3, 0]], slots=slots), sampler.make_outputs(2)
tokens = []
for _ in range(8):
    sampler.step(batch, out)
    batch.logits.copy_(bigram[out.new_tokens])  # the next forward pass
    tokens.append(out.new_tokens[0].item())
sampler.cancel(request)
assert tokens == expected
assert out.finish_reasons.tolist() == [FinishReason.LENGTH, 0]

# A CUDA graph serves a request that was added after the capture.
if torch.cuda.is_available():
    batch.slots.fill_(-1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        sampler.step(batch, out)

    request = start()
    batch.slots[0] = request.slots[0]
    batch.logits[0] = bigram[3]
    graph.replay()
    assert out.new_tokens.tolist() == [expected[0], 0]
