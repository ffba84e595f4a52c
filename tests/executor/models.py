"""The small real model, loaded once for each device, and transformers' own answers."""

import copy
from functools import cache

import numpy as np
import torch

from tests.support import MODEL
from trt_sampler import SamplingParams
from trt_sampler.common.bitmask import pack_bitmask
from trt_sampler.executor import Executor, load_model, load_tokenizer
from trt_sampler.text import Vocabulary

PROMPTS = (
    "The capital of France is",
    "Once",
    "def add(a, b):\n    return",
    "One, two, three, four. One, two, three, four. One, two, three, four. One,",
    "The weather in the north of the country was",
)


@cache
def model(device):
    return load_model(MODEL, device, torch.float32)


@cache
def tokenizer():
    return load_tokenizer(MODEL)


@cache
def thinker():
    """The tokenizer with a chat template and a reasoning model's tokens, at ids that the model leaves unused."""
    tagged = copy.deepcopy(tokenizer())
    tagged.add_tokens(["<think>", "</think>", "<tool_call>"])
    tagged.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tagged.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role + '\n' + m.content }}"
        "{% for call in m.tool_calls %}<tool_call>{{ call.function.arguments | tojson }}{% endfor %}"
        "<|im_end|>{{ '\n' }}{% endfor %}<|im_start|>assistant{{ '\n' }}"
    )
    return tagged


@cache
def vocabulary():
    return Vocabulary(tokenizer(), model("cpu").config.vocab_size)


@cache
def perturbed_model(device):
    """A drafter that is right often, but not always."""
    draft, generator = copy.deepcopy(model(device)), torch.Generator().manual_seed(0)
    weight = draft.get_input_embeddings().weight.data
    weight += 0.3 * weight.std() * torch.randn(weight.shape, generator=generator).to(device)
    return draft


class Script:
    """A constraint that makes the model write these tokens."""

    def __init__(self, token_ids):
        self._token_ids = token_ids

    def restrict(self, output_ids, row):
        row &= pack_bitmask(np.arange(32 * len(row)) == self._token_ids[len(output_ids)])


def make_executor(device="cpu", **args):
    return Executor(model(device), vocabulary(), **{"seed": 0, **args})


def complete(executor, prompt, *, stop=(), bad=(), constraints=(), **params):
    generation = executor.submit(prompt, SamplingParams(**params), stop=stop, bad=bad, constraints=constraints)
    executor.finish()
    assert generation.error is None
    return generation.completions


def transformers_generate(device, prompt, **options):
    """Returns the prompt's length, and the output of `generate`."""
    ids = torch.tensor([tokenizer().encode(prompt)], device=device)
    options = {"do_sample": False, "pad_token_id": 1, "return_dict_in_generate": True, **options}
    return ids.shape[1], model(device).generate(ids, attention_mask=torch.ones_like(ids), **options)


def spell(vocabulary, token_ids):
    return b"".join(vocabulary.pieces[token] for token in token_ids)
