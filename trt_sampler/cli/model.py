"""Loads the model that the flags name, and puts a prompt to it as they say."""

import argparse
import sys
from collections.abc import Mapping
from typing import Any

import torch

from trt_sampler import backends, sampling_utils
from trt_sampler.args import Args
from trt_sampler.cli import terminal
from trt_sampler.common import checks
from trt_sampler.common.extras import import_extra
from trt_sampler.executor import load_model, load_tokenizer
from trt_sampler.text.prompts import Messages
from trt_sampler.text.vocabulary import Vocabulary


def load(args: argparse.Namespace, name: str) -> tuple[Any, Any]:
    """The model and its tokenizer. What the sampler lacks is reported first, ahead of any download."""
    if args.system is not None:
        checks.utf8("--system", args.system)
    sampling_utils.require_flashinfer()
    asked = Args(vocab_size=1, device=args.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    device = backends.resolve_device(asked.device)
    if not sys.stderr.isatty():
        import_extra("transformers").logging.disable_progress_bar()
    terminal.note(f"loading {name}")
    model = load_model(name, device, args.dtype and getattr(torch, args.dtype))
    return model, load_tokenizer(name)


def encode(
    args: argparse.Namespace, vocabulary: Vocabulary, prompt: str | Messages, *, limit: int, raw: bool = False
) -> list[int]:
    """`raw` says that the prompt is text to continue, whatever the flags say."""
    if args.system is not None and not (raw and isinstance(prompt, str)):
        if not vocabulary.tokenizer.chat_template:
            raise ValueError(f"--system needs a chat template, and {args.model} has none")
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        roles = [message.get("role") for message in messages if isinstance(message, Mapping)]
        if roles and "system" not in roles and "developer" not in roles:
            prompt = [{"role": "system", "content": args.system}, *messages]
    return vocabulary.encode(prompt, chat=not (raw or args.raw), limit=limit)
