"""A Llama whose logits are a table's row for the latest token, bit for bit on any device, and drafters for it.

So a test can work out what plain decoding gives, with no engine.
"""

import json
import math

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from trt_sampler import sample_logits

VOCAB, END = 256, 0
DOOMED, POISON = 250, 255  # the first counts up to the second, whose logits are NaN
_SCALE = math.sqrt(VOCAB)  # what a norm makes of a one-hot vector

TABLE = (torch.randn(VOCAB, VOCAB, generator=torch.Generator().manual_seed(0)) * 2.5).bfloat16().float()
TABLE[:, DOOMED:] = -64
TABLE[range(DOOMED, POISON), range(DOOMED + 1, VOCAB)] = 64


def save(folder):
    """Writes the target, an EAGLE head that knows it roughly, and a list of most ids for a head that has only those."""
    one_hot, ones = torch.eye(VOCAB), torch.ones(VOCAB)
    names = [f"self_attn.{each}_proj" for each in "qkvo"] + [f"mlp.{each}_proj" for each in ("gate", "up", "down")]
    layer = dict.fromkeys(names, 0 * one_hot) | {"input_layernorm": ones, "post_attention_layernorm": ones}
    layers = {f"layers.{index}.{name}.weight": weight for index in range(2) for name, weight in layer.items()}
    embeddings = one_hot.index_fill(0, torch.tensor(POISON), math.nan)
    body = layers | {"embed_tokens.weight": embeddings, "norm.weight": ones}
    target = {f"model.{name}": weight for name, weight in body.items()} | {"lm_head.weight": TABLE.T / _SCALE}
    blurred = 0.8 * one_hot + 0.3 * one_hot[:, torch.arange(VOCAB) * 7 % DOOMED]
    head = layers | {"fc.weight": torch.cat([blurred * _SCALE, 0 * one_hot], 1), "fc.bias": 0 * ones}
    sizes = {"vocab_size": VOCAB, "hidden_size": VOCAB, "intermediate_size": VOCAB, "num_attention_heads": 2}
    config = sizes | {"model_type": "llama", "num_hidden_layers": 2, "rms_norm_eps": 1e-12, "eos_token_id": END}
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: id_ for id_, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    for name, kind, weights in (("target", "LlamaForCausalLM", target), ("head", "LlamaForCausalLMEagle", head)):
        PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=alphabet[END]).save_pretrained(folder / name)
        (folder / name / "config.json").write_text(json.dumps(config | {"architectures": [kind], "dtype": "bfloat16"}))
        copies = {key: weight.bfloat16().contiguous() for key, weight in weights.items()}
        save_file(copies, folder / name / "model.safetensors")
    torch.save([id_ for id_ in reversed(range(VOCAB)) if id_ % 8], folder / "some_ids.pt")


def edited_row(settings, output, latest):
    """In SGLang's order."""
    counts = torch.tensor(output, dtype=torch.int64).bincount(minlength=VOCAB)
    seen, scale = counts > 0, settings.get("repetition_penalty", 1)
    row = TABLE[latest] - (counts * settings.get("frequency_penalty", 0) + seen * settings.get("presence_penalty", 0))
    row = row.where(~seen, torch.where(row < 0, row * scale, row / scale))
    for id_, bias in settings.get("logit_bias", {}).items():
        row[int(id_)] += bias
    if len(output) < settings.get("min_new_tokens", 0):
        row[END] = -math.inf
    return row


def decode(prompt, settings):
    """A greedy or seeded request's tokens, and for each the logprobs of all tokens."""
    extras = dict(settings.get("custom_params", {}))
    output, logprobs, forced = [], [], extras.pop("forced_token_ids", [])
    filters = {name: settings[name] for name in ("temperature", "top_k", "top_p", "min_p") if name in settings}
    while len(output) < settings["max_new_tokens"] and (settings.get("ignore_eos") or END not in output):
        row = edited_row(settings, output, (prompt + output)[-1])
        noise = {"seed": settings.get("sampling_seed", 0), "offset": len(prompt) + len(output)}
        noise = {name: torch.tensor([value]) for name, value in noise.items()}
        drawn = sample_logits(row[None], **filters, **extras, **noise, top_p_base="row").tokens.item()
        output.append(forced[len(output)] if len(output) < len(forced) else drawn)
        logprobs.append((row / (settings["temperature"] or 1)).log_softmax(0))
    return output, logprobs
