"""A small transformers model, and one call that runs it on either sampler."""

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


def run(model, prompts=PROMPTS, *, ours=True, **settings):
    ids = torch.tensor(prompts, device=model.device)
    settings = {"max_new_tokens": 12, "custom_generate": generate if ours else None, **settings}
    return model.generate(ids, attention_mask=(ids != PAD).long(), **settings)
