"""A small inference engine with a KV cache, streamed text, drafts and JSON schemas. docs/tutorial.md explains it."""

import json

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from trt_sampler import Request, SamplingParams, TorchSampler
from trt_sampler.integrations.xgrammar import SchemaCompiler
from trt_sampler.text import Detokenizer, Vocabulary, build_bitmask

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
vocab_size = model.config.vocab_size

sampler = TorchSampler(TorchSampler.Args(vocab_size=vocab_size, max_num_sequences=2, max_draft_len=3, device=device))
vocabulary = Vocabulary(tokenizer, vocab_size)
schemas = SchemaCompiler(vocabulary)


class Job:
    def __init__(self, prompt, schema=None, **settings):
        params = SamplingParams(end_id=tokenizer.eos_token_id, **settings)
        self.request = Request(vocabulary.encode(prompt), params)  # as a user's message
        self.detokenizer = Detokenizer(self.request, vocabulary)
        self.constraints = [schemas.constraint(schema, params.end_ids)] if schema else []
        self.cache = DynamicCache()

    def output(self):
        return self.request.outputs[0].token_ids

    def tokens(self):
        return self.request.prompt_ids + self.output()


def guess(tokens, count):
    for at in reversed(range(len(tokens) - 1)):
        if tokens[at] == tokens[-1]:
            return tokens[at + 1 : at + 1 + count]
    return []


@torch.inference_mode()
def forward(job):
    uncached = job.tokens()[job.cache.get_seq_length() :] + job.request.draft_ids
    input_ids = torch.tensor([uncached], device=device)
    return model(input_ids, cache=job.cache, logits_to_keep=job.request.num_rows).logits[0]


def mask_rows(job):
    drafts = job.request.draft_ids
    return [(job.constraints, job.output() + drafts[:count]) for count in range(len(drafts) + 1)]


def serve(jobs, num_drafts=3):
    waiting, running = list(jobs), []
    while waiting or running:
        while waiting and sampler.num_free_slots:
            running.append(waiting.pop(0))
            sampler.add_request(running[-1].request)

        for job in running:
            job.request.draft_ids = guess(job.tokens(), num_drafts)
        logits = torch.cat([forward(job) for job in running])
        bitmask = build_bitmask([row for job in running for row in mask_rows(job)], vocab_size)
        state = sampler.sample_async([job.request for job in running], logits, bitmask=bitmask)
        sampler.update_requests(state)

        for job in running:
            if rejected := job.cache.get_seq_length() - (len(job.tokens()) - 1):
                job.cache.crop(-rejected)
            for delta in job.detokenizer.deltas():
                yield job, delta.text
        running = [job for job in running if not job.request.finished]


if __name__ == "__main__":
    schema = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 20}}, "required": ["city"]}
    question = Job("Which city is the capital of France? Answer in JSON.", schema, max_tokens=64)
    echo = Job("Repeat this sentence: The quick brown fox jumps over the lazy dog.", top_p=0.5, seed=1, max_tokens=16)
    for job, text in serve([question, echo]):
        if job is echo:
            print(text, end="", flush=True)
    print("\n", json.loads(question.detokenizer.texts()[0]), sep="")
