"""The command's flags. This module imports no torch, so help and a wrong flag are answered at once."""

import argparse
from typing import Any

from trt_sampler.args import (
    ACCEPTANCE_RULES,
    BACKENDS,
    DEFAULT_BATCH_SIZE,
    DEFAULT_DRAFT_LEN,
    DEFAULT_MAX_NUM_TOKENS,
    ON_BUILD_FAILURE,
    Args,
)
from trt_sampler.cli import setting_flags
from trt_sampler.common.extras import installed_version
from trt_sampler.integrations import watermark_key

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPT = "a message to the model, or text for it to continue"


def build_parser() -> argparse.ArgumentParser:
    """Each command runs in the module of its name."""
    parser = argparse.ArgumentParser(
        prog="trt-sampler", description="Run a language model on an exact token sampler.", allow_abbrev=False
    )
    version = installed_version("trt-sampler") or "(not installed)"
    parser.add_argument("--version", action="version", version=f"%(prog)s {version}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, add_flags, text in (
        ("generate", _add_generate, "Generate text from a prompt, or from a file of prompts."),
        ("explain", _add_explain, "Show the likeliest next tokens, and which setting removes each."),
        ("detect", _add_detect, "Test a text, or each text in a file of records, for the watermark."),
        ("doctor", _add_doctor, "Check the installation, and say how to fix what is missing."),
    ):
        add_flags(commands.add_parser(name, help=text, description=text, allow_abbrev=False))
    return parser


def _add_generate(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s (PROMPT | --input FILE) [options]"
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("prompt", nargs="?", help=_PROMPT)
    source.add_argument(
        "--input",
        metavar="FILE",
        help='JSON Lines such as {"prompt": "Hi", "top_k": 5}, or - for stdin; the flags are each line\'s defaults',
    )
    parser.add_argument("--json", action="store_true", help="print a JSON record in place of text")
    _add_session(parser)
    setting_flags.add_arguments(parser, results=True)


def _add_session(parser: argparse.ArgumentParser) -> None:
    group = _add_model(parser)
    group.add_argument(
        "--backend",
        choices=BACKENDS,
        default="auto",
        help="flashinfer lets FlashInfer draw where it can, for comparison (default: auto)",
    )
    group.add_argument(
        "--on-build-failure",
        choices=ON_BUILD_FAILURE,
        help="build FlashInfer's kernels at start-up, and raise or warn if that fails (default: build none)",
    )
    group.add_argument(
        "--batch-size",
        type=int,
        metavar="N",
        help=f"samples and beams at a time (default: {DEFAULT_BATCH_SIZE}, or what one request needs, up to 1024)",
    )
    group.add_argument(
        "--max-seq-len",
        type=int,
        default=Args.max_seq_len,
        metavar="N",
        help="the most tokens of a prompt and its output (default: %(default)s, or the model's limit if less)",
    )
    group.add_argument(
        "--max-num-tokens",
        type=int,
        default=DEFAULT_MAX_NUM_TOKENS,
        metavar="N",
        help="the most tokens in a batch, with each sequence padded to the longest (default: %(default)s)",
    )
    group = parser.add_argument_group("speculative decoding")
    drafters = group.add_mutually_exclusive_group()
    drafters.add_argument("--prompt-lookup", action="store_true", help="draft from repeats in the text so far")
    drafters.add_argument("--draft-model", metavar="MODEL", help="draft with a model that has the same tokenizer")
    group.add_argument(
        "--draft-len", type=int, metavar="N", help=f"tokens to draft in each step (default: {DEFAULT_DRAFT_LEN})"
    )
    group.add_argument(
        "--acceptance",
        choices=[rule for rule in ACCEPTANCE_RULES if rule != "auto"],
        help="how drafts are verified: strict (default) changes no token; only relaxed changes the distribution",
    )


def _add_explain(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s PROMPT [options]"
    parser.add_argument("prompt", help=_PROMPT)
    parser.add_argument("--after", default="", metavar="TEXT", help="the answer so far")
    parser.add_argument("--top", type=int, default=10, metavar="N", help="how many tokens to show (default: 10)")
    _add_model(parser)
    setting_flags.add_arguments(parser, results=False)


def _add_detect(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s (TEXT | --text-file FILE | --input FILE) [options]"
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("text", nargs="?", help="what the model may have written, without its prompt")
    source.add_argument("--text-file", metavar="FILE", help="read the text from a file, or - for stdin")
    source.add_argument(
        "--input",
        metavar="FILE",
        help='JSON Lines from generate or such as {"text": "Hi"}, or - for stdin',
    )
    parser.add_argument(
        "--watermark-key",
        "--key",
        metavar="KEY",
        help=f"the secret that marked the text (default: ${watermark_key.VARIABLE})",
    )
    parser.add_argument(
        "--watermark-context",
        "--context",
        type=int,
        default=4,
        metavar="N",
        help="the value that the text was generated with (default: %(default)s)",
    )
    parser.add_argument("--model", default=DEFAULT_MODEL, help="the model that wrote the text (default: %(default)s)")
    parser.add_argument(
        "--threshold",
        type=float,
        default=1e-4,
        metavar="P",
        help="call a text marked below this p-value, which is the rate of false alarms (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print a JSON record in place of text")


def _add_doctor(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--vocab-size",
        type=int,
        default=128_256,
        help="launch the kernels for this vocabulary size (default: %(default)s)",
    )
    parser.add_argument(
        "--backend",
        choices=BACKENDS,
        default="auto",
        help="launch the kernels of this backend (default: %(default)s)",
    )


def _add_model(parser: argparse.ArgumentParser) -> Any:
    """Returns the group of flags, whose type argparse keeps private."""
    group = parser.add_argument_group("model")
    group.add_argument("--model", default=DEFAULT_MODEL, help="a Hugging Face name or a folder (default: %(default)s)")
    group.add_argument("--device", help="cpu, cuda or cuda:N (default: cuda if there is a GPU)")
    group.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        help="the type of the weights (default: float32 on the CPU, the model's own on a GPU)",
    )
    chat = group.add_mutually_exclusive_group()
    chat.add_argument("--system", metavar="TEXT", help="a system message, for each conversation that has none")
    chat.add_argument("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    return group
