"""Loads models and tokenizers, with errors that say what to do."""

import os
from typing import Any

import torch

from trt_sampler.common.extras import import_extra
from trt_sampler.features.fields import as_ids


def load_model(name: str, device: str | torch.device, dtype: torch.dtype | None = None) -> Any:
    """A causal language model from the Hugging Face Hub or a folder.

    Without `dtype`, it is fp32 on the CPU and as it was saved on a GPU.
    """
    default = torch.float32 if torch.device(device).type == "cpu" else "auto"
    return _load("AutoModelForCausalLM", "model", name, dtype=dtype or default).to(device).eval()


def load_tokenizer(name: str) -> Any:
    return _load("AutoTokenizer", "tokenizer", name)


def end_ids(model: Any, tokenizer: Any) -> list[int]:
    """The end tokens of the model's `generation_config` and of its tokenizer. A fine-tuned model often updates one."""
    ids = [*as_ids(model.generation_config.eos_token_id), *as_ids(tokenizer.eos_token_id)]
    return [id_ for id_ in dict.fromkeys(ids) if id_ < model.config.get_text_config(decoder=True).vocab_size]


def _load(loader: str, what: str, name: str, **options: Any) -> Any:
    auto_class = getattr(import_extra("transformers"), loader)
    if os.path.isabs(name) or name.startswith((".", "~")):
        name = os.path.expanduser(name)
        if not os.path.isdir(name):
            raise OSError(f"cannot load the {what} {name!r}: there is no such folder")
    try:
        return auto_class.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # the hub, safetensors and tokenizers each raise their own kinds
        cause = str(error).strip().partition("\n")[0]
        raise OSError(f"cannot load the {what} {name!r}: {cause}") from error
