"""The flags that choose a model, and loading what they name."""

import argparse
import sys
from typing import Any

import torch

from trt_sampler import backends, sampling_utils
from trt_sampler.args import Args
from trt_sampler.executor import load_model, load_tokenizer
from trt_sampler.executor.loading import import_extra

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_arguments(parser: argparse.ArgumentParser) -> Any:
    """Returns the group of flags, whose type argparse keeps private."""
    group = parser.add_argument_group("model")
    group.add_argument("--model", default=DEFAULT_MODEL, help="a Hugging Face name or a folder (default: %(default)s)")
    group.add_argument("--device", help="cpu, cuda or cuda:N (default: cuda if there is a GPU)")
    group.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        help="of the weights (default: float32 on the CPU, the model's own on a GPU)",
    )
    group.add_argument("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    return group


def load(args: argparse.Namespace, name: str) -> tuple[Any, Any]:
    """The model and its tokenizer. What the sampler lacks is reported first, ahead of any download."""
    sampling_utils.require_flashinfer()
    asked = Args(vocab_size=1, device=args.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    device = backends.resolve_device(asked.device)
    if not sys.stderr.isatty():
        import_extra("transformers").logging.disable_progress_bar()
    model = load_model(name, device, args.dtype and getattr(torch, args.dtype))
    return model, load_tokenizer(name)
