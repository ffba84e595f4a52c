"""The executor as the flags of `generate` describe it."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property

import torch

from trt_sampler.args import DEFAULT_BATCH_SIZE, DEFAULT_DRAFT_LEN, largest
from trt_sampler.cli import model, terminal
from trt_sampler.cli.request import CliRequest
from trt_sampler.common import checks
from trt_sampler.executor import CachedModel, Executor, Generation
from trt_sampler.integrations.xgrammar import SchemaCompiler
from trt_sampler.params import SamplingParams
from trt_sampler.speculative.drafters import Drafter, DraftModel, PromptLookup
from trt_sampler.step.sizing import list_limits
from trt_sampler.text import Vocabulary

_WIDEST = largest("max_beam_width")  # also the most slots that a request gets without --batch-size


class Session:
    """Loads the models and builds an executor that is large enough for these requests."""

    def __init__(self, args: argparse.Namespace, requests: Sequence[CliRequest]) -> None:
        drafting = args.prompt_lookup or args.draft_model
        if not drafting and (args.draft_len is not None or args.acceptance):
            raise ValueError("--draft-len and --acceptance need --prompt-lookup or --draft-model")
        _check_sizes(args)
        target, tokenizer = model.load(args, args.model)
        vocabulary = Vocabulary(tokenizer, CachedModel(target).vocab_size)
        params = list(_servable(requests, vocabulary))
        drafter: Drafter | None = PromptLookup() if args.prompt_lookup else None
        if args.draft_model:
            draft, draft_tokenizer = model.load(args, args.draft_model)
            ours, theirs = sorted((tokenizer.get_vocab(), draft_tokenizer.get_vocab()), key=len)
            if not ours.items() <= theirs.items():
                raise ValueError(f"--draft-model {args.draft_model} has another tokenizer than {args.model}")
            drafter = DraftModel(CachedModel(draft))
        self._args = args
        building = {"on_build_failure": args.on_build_failure} if args.on_build_failure else {}
        may_compile = target.device.type == "cuda" and (building or args.backend == "flashinfer")
        with terminal.starting_kernels() if may_compile else nullcontext():
            self.executor = Executor(
                target,
                vocabulary,
                drafter=drafter,
                max_num_tokens=args.max_num_tokens,
                max_num_sequences=args.batch_size or max([DEFAULT_BATCH_SIZE] + [p.num_slots for p in params]),
                max_beam_width=max((p.num_slots for p in params if p.use_beam_search), default=1),
                max_seq_len=args.max_seq_len,
                max_draft_len=(args.draft_len or DEFAULT_DRAFT_LEN) if drafting else 0,
                acceptance=args.acceptance or "strict",
                backend=args.backend,
                **building,
                **list_limits(params),
            )
        device = self.executor.sampler.device
        kernels = "plain PyTorch" if device.type == "cpu" else torch.cuda.get_device_name(device)
        dtype = str(target.dtype).removeprefix("torch.")
        terminal.note(f"model {args.model} ({dtype}), device {device} ({kernels}), backend {args.backend}")

    def submit(self, prompt: str | list[dict[str, str]], request: CliRequest, *, raw: bool = False) -> Generation:
        executor = self.executor
        params = executor.with_end_id(request.params_for(executor.vocabulary))
        if params.use_beam_search:
            checks.integer("the beam width", params.num_slots, 1, _WIDEST)
        if params.num_slots > (batch_size := executor.sampler.args.max_num_sequences):
            raise ValueError(
                f"n, best_of or the beam width asks for {params.num_slots} sequences at a time, and the batch has "
                f"{batch_size}: give --batch-size {params.num_slots}"
            )
        constraints = []
        if request.json_schema is not None:
            constraints.append(self._schemas.constraint(request.json_schema, params.end_ids))
        prompt_ids = model.encode(
            self._args, executor.vocabulary, prompt, limit=executor.sampler.args.max_seq_len, raw=raw
        )
        return executor.submit(prompt_ids, params, stop=request.stop, bad=request.bad, constraints=constraints)

    def report_drafts(self) -> None:
        stats = self.executor.draft_stats
        if stats.steps:
            terminal.note(
                f"accepted {stats.accepted} of {stats.drafted} drafts "
                f"({stats.accepted / stats.drafted:.0%}), "
                f"{1 + stats.accepted / stats.steps:.2f} tokens a drafted step"
            )
        elif self.executor.sampler.args.max_draft_len:
            terminal.note("no drafts were made: they need one sample, no beams, and for prompt lookup a repeat")

    @cached_property
    def _schemas(self) -> SchemaCompiler:
        return SchemaCompiler(self.executor.vocabulary)


def _servable(requests: Sequence[CliRequest], vocabulary: Vocabulary) -> Iterator[SamplingParams]:
    """`submit` says what is wrong with the others."""
    for request in requests:
        if request.params.num_slots <= _WIDEST:
            with suppress(ValueError):
                yield request.params_for(vocabulary)


def _check_sizes(args: argparse.Namespace) -> None:
    """Ahead of loading a model, and by the flags' names rather than those in `Args`."""
    for flag, value, most in (
        ("--batch-size", args.batch_size, largest("max_num_sequences")),
        ("--max-seq-len", args.max_seq_len, largest("max_seq_len")),
        ("--max-num-tokens", args.max_num_tokens, checks.INT32_MAX),
        ("--draft-len", args.draft_len, largest("max_draft_len")),
    ):
        if value is not None and not 1 <= value <= most:
            raise ValueError(f"{flag} must be at least 1 and at most {most}, got {value}")
