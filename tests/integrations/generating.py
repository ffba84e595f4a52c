"""A small transformers model, and one call that runs it on either sampler."""

import string

import pytest
import tokenizers
import torch
import transformers as hf

from trt_sampler.integrations.transformers import generate

VOCAB, PAD, END = 40, 1, 7
PROMPTS = [[5, 9, 3, 9, 12], [PAD, PAD, 20, 4, 4], [PAD, PAD, PAD, PAD, 33]]
TOKENS = {"pad_token_id": PAD, "eos_token_id": END, "bos_token_id": 2}


def small_model(device, vocab_size=VOCAB):
    torch.manual_seed(0)
    config = hf.GPT2Config(
        vocab_size=vocab_size, n_positions=64, n_embd=32, n_layer=1, n_head=2, initializer_range=0.3, **TOKENS
    )
    return hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").to(device).eval()


def small_tokenizer():
    """A letter for each id, apart from the special ones. Stop strings need the letters a to f."""
    pieces = dict(enumerate(reversed(string.ascii_letters[:VOCAB]))) | {PAD: "<pad>", END: "<end>"}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: token for token, piece in pieces.items()}, []))
    backend.decoder = tokenizers.decoders.Fuse()
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<end>")


class Recorder(hf.generation.BaseStreamer):
    def __init__(self):
        self.calls = []

    def put(self, value):
        self.calls.append(value.tolist())

    def end(self):
        self.calls.append("end")


def small_translator(device):
    torch.manual_seed(0)
    sizes = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
    }
    config = hf.BartConfig(vocab_size=VOCAB, d_model=16, init_std=0.5, forced_eos_token_id=END, **sizes, **TOKENS)
    return hf.AutoModelForSeq2SeqLM.from_config(config, attn_implementation="eager").to(device).eval()


def run(model, prompts=PROMPTS, *, ours=True, **settings):
    ids = torch.tensor(prompts, device=model.device)
    settings = {"max_new_tokens": 12, "custom_generate": generate if ours else None, **settings}
    return model.generate(ids, attention_mask=(ids != PAD).long(), **settings)


def assert_refused_before_the_model_runs(model, mocker, message, settings):
    spy = mocker.spy(model.transformer, "forward")
    with pytest.raises(ValueError, match=message):
        run(model, **settings)
    assert spy.call_count == 0
