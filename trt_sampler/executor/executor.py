"""`Executor`: admits requests as room comes free, with one forward pass and one sampling launch a step."""

from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trt_sampler.args import DEFAULT_BATCH_SIZE, DEFAULT_DRAFT_LEN, DEFAULT_MAX_NUM_TOKENS, Args
from trt_sampler.common import checks
from trt_sampler.executor.budget import TokenBudget
from trt_sampler.executor.cached_model import CachedModel
from trt_sampler.executor.generation import Generation
from trt_sampler.executor.loading import end_ids
from trt_sampler.params import SamplingParams
from trt_sampler.request import LogitsProcessor, Request
from trt_sampler.sampler import SamplerWithoutWarmUp, TorchSampler
from trt_sampler.speculative import SpecWorkerBase
from trt_sampler.speculative.drafters import Drafter
from trt_sampler.text.breakers import with_breakers
from trt_sampler.text.constraints import Constraint, Guarded, build_bitmask
from trt_sampler.text.vocabulary import Vocabulary


@dataclass
class DraftStats:
    """Totals over the steps that verified drafts, with one step counted for each request in it."""

    steps: int = 0
    drafted: int = 0
    accepted: int = 0


class Executor:
    """Generates text from a transformers causal language model, on the model's device.

    tokenizer: the model's, or a `Vocabulary` of it.
    max_num_tokens: a request waits while the batch with it would hold more tokens than this, with each sample and
          beam padded to the longest. One that is larger by itself runs alone.
    args: fields of `TorchSampler.Args` other than `vocab_size` and `device`. `max_seq_len` is clamped to the
          positions that the model and the drafter have.

    The sampler is built here, so whatever it lacks raises here. FlashInfer's kernels are built only for
    `backend="flashinfer"`, or if `on_build_failure` is given.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        drafter: Drafter | None = None,
        max_num_tokens: int = DEFAULT_MAX_NUM_TOKENS,
        **args: Any,
    ) -> None:
        self.model = CachedModel(model)
        size = self.model.vocab_size
        self.vocabulary = tokenizer if isinstance(tokenizer, Vocabulary) else Vocabulary(tokenizer, size)
        if len(self.vocabulary.pieces) != size:
            raise ValueError(f"the Vocabulary has size {len(self.vocabulary.pieces)}, and the model {size}")
        args = {
            "max_num_sequences": DEFAULT_BATCH_SIZE,
            "max_draft_len": DEFAULT_DRAFT_LEN if drafter else 0,
            "acceptance": "strict",
            **args,
        }
        asked = Args(vocab_size=size, device=self.model.device, **args)
        limits = (asked.max_seq_len, self.model.max_length, drafter.max_length if drafter else None)
        kind = TorchSampler if "on_build_failure" in args else SamplerWithoutWarmUp
        self.sampler = kind(replace(asked, max_seq_len=min(filter(None, limits))))
        self.draft_stats = DraftStats()
        self._drafter, self._worker = drafter, SpecWorkerBase(self.sampler)
        self._max_num_tokens = checks.integer("max_num_tokens", max_num_tokens, 1)
        self._waiting: deque[Generation] = deque()
        self._running: dict[Generation, int] = {}  # with the length of the longest row that each last had

    def with_end_id(self, params: SamplingParams) -> SamplingParams:
        """The settings, with the model's end ids where they name none."""
        if params.end_id is not None:
            return params
        return replace(params, end_id=end_ids(self.model.model, self.vocabulary.tokenizer) or None)

    def submit(
        self,
        prompt: str | Sequence[int],
        params: SamplingParams | None = None,
        *,
        stop: str | Sequence[str] = (),
        bad: str | Sequence[str] = (),
        dry_breaker: str | Sequence[str] = (),
        constraints: Sequence[Constraint] = (),
        logits_processors: Sequence[LogitsProcessor] | None = None,
    ) -> Generation:
        """Queues a request. A string goes through the chat template, if the tokenizer has one.

        stop: strings that end a sample, and are left out of its text.
        bad:  strings that never appear in the text.
        dry_breaker: strings that no repeat reaches across. Their ids are added to `params.dry_breaker_ids`.

        Raises ValueError on bad input. A prompt that is too long, and whatever `add_request` refuses, becomes the
        generation's `error`.
        """
        limit = self.sampler.args.max_seq_len
        prompt_ids = self.vocabulary.encode(prompt, limit=limit) if isinstance(prompt, str) else prompt
        params = with_breakers(self.with_end_id(params or SamplingParams()), self.vocabulary, dry_breaker)
        checks.within_limit(
            "n, best_of or the beam width",
            params.num_slots,
            "max_num_sequences",
            self.sampler.args.max_num_sequences,
        )
        request = Request(prompt_ids, params, logits_processors=logits_processors)
        if not request.prompt_ids:
            raise ValueError("the prompt has no tokens, and the model needs one to continue")
        generation = Generation(request, self.vocabulary, stop, bad, constraints)
        self._waiting.append(generation)
        return generation

    def cancel(self, generation: Generation) -> None:
        """Ends a waiting or running generation, which keeps its text so far."""
        with self._mending():
            self._end(generation)

    def run(self) -> Iterator[Generation]:
        """Steps until nothing is left, and yields a generation after each step that it took part in."""
        while self._waiting or self._running:
            yield from self.step()

    def finish(self) -> None:
        """Steps until nothing is left."""
        deque(self.run(), maxlen=0)

    @torch.inference_mode()
    def step(self) -> list[Generation]:
        """Returns the generations that advanced, and those that were refused.

        After an exception or Ctrl-C in here, every generation's text matches its tokens, and the next step goes on.
        """
        with self._mending():
            self._retire()
            refused = self._admit()
            batch = list(self._running)
            if not all(generation.finished for generation in batch):
                live = [generation for generation in batch if not generation.request.finished]
                self._draft(live)
                self._sample(live)
                self._read_text()
            self._retire()
        return refused + batch

    @contextmanager
    def _mending(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.sampler.drain()
            for generation in self._running:
                generation.rewind()
            self._read_text()
            raise

    def _read_text(self) -> None:
        for generation in self._running:
            for index in generation.reader.update():
                self.sampler.stop(generation.request, index)
            if generation.failure is not None:
                self._end(generation)

    def _end(self, generation: Generation) -> None:
        self.sampler.cancel(generation.request)
        generation.reader.update()

    def _retire(self) -> None:
        self._running = {generation: size for generation, size in self._running.items() if not generation.finished}

    def _admit(self) -> list[Generation]:
        """First come, first served: a wide or long request waits for its room, and none overtakes it."""
        budget = TokenBudget(self._max_num_tokens)
        for generation, length in self._running.items():
            budget.add(generation.request.params.num_slots, length)
        refused = []
        while self._waiting:
            generation = self._waiting[0]
            try:
                if not generation.finished and not self._start(generation, budget):
                    break
            except ValueError as error:
                generation.fail(str(error))
                self._end(generation)
                refused.append(generation)
            self._waiting.popleft()
        return refused

    def _start(self, generation: Generation, budget: TokenBudget) -> bool:
        """Returns whether there was room. Raises ValueError for a request that can never run."""
        request, length, limit = generation.request, generation.prompt_length, self.sampler.args.max_seq_len
        if length >= limit:  # it may be only the beginning of a huge prompt
            raise ValueError(f"the prompt has at least {length} tokens: max_seq_len={limit} leaves no room for more")
        budget.add(request.params.num_slots, length, scored=not generation.prompt_scored)
        if not (request.slots or request.finished):  # else an interrupted step has added it
            if request.params.num_slots > self.sampler.num_free_slots or (self._running and budget.exceeded):
                return False
            self.sampler.add_request(request)
        self._running[generation] = length
        return True

    def _draft(self, batch: list[Generation]) -> None:
        lone = [g for g in batch if not g.reader.ranked and g.request.params.n == 1]
        if self._drafter is not None and lone:
            requests, budgets = [g.request for g in lone], list(map(self._draft_budget, lone))
            self._drafter.propose(self._worker, requests, budgets, partial(self._bitmask, lone))

    def _draft_budget(self, generation: Generation) -> int:
        """How many drafts leave room for the token that follows them."""
        args, request = self.sampler.args, generation.request
        room = min(request.params.max_tokens or args.max_seq_len, args.max_seq_len - generation.prompt_length)
        return min(args.max_draft_len, room - request.outputs[0].num_tokens - 1)

    def _sample(self, batch: list[Generation]) -> None:
        requests = [generation.request for generation in batch]
        prefixes = list(map(_packed_prefixes, requests))
        self._running.update(zip(batch, (len(rows[-1]) for rows in prefixes), strict=True))
        drafted = [(request, len(request.draft_ids)) for request in requests if len(request.draft_ids)]
        owners = [generation for generation in batch for _ in range(generation.request.num_rows)]
        # A constraint gets its tokens as a list, which the request makes faster than an array can.
        listed = [g.request.row_prefixes() if g.constraints else rows for g, rows in zip(batch, prefixes, strict=True)]
        bitmask = self._bitmask(owners, [prefix for rows in listed for prefix in rows])
        logits = self._logits(batch, prefixes)
        if requests:
            self.sampler.update_requests(self.sampler.sample_async(requests, logits, bitmask=bitmask))
        for request, count in drafted:
            self.draft_stats.steps += 1
            self.draft_stats.drafted += count
            self.draft_stats.accepted += len(request.accepted_drafts)

    def _logits(self, batch: list[Generation], prefixes: Sequence[Sequence[Sequence[int]]]) -> Tensor:
        """The step's rows. The same forward pass scores the prompts that have just come in."""
        sequences: list[Sequence[int]] = []
        counts: list[int] = []
        for generation, rows in zip(batch, prefixes, strict=True):
            request = generation.request
            chain = len(request.draft_ids) > 0  # its rows are the last positions of one sequence
            sequences += rows[-1:] if chain else rows
            counts += [len(rows)] if chain else [1] * len(rows)
        unscored = [generation for generation in self._running if not generation.prompt_scored]
        prompts = [generation.request.prompt_ids for generation in unscored]
        lengths = list(map(len, prompts))
        all_rows = self.vocabulary.ban_unused(self.model([*sequences, *prompts], counts + lengths))
        logits, *prompt_logits = all_rows.split([sum(counts), *lengths])
        for generation, rows_of_prompt in zip(unscored, prompt_logits, strict=True):
            self.sampler.score_prompt(generation.request, rows_of_prompt)
            generation.prompt_scored = True
        return logits

    def _bitmask(self, owners: Sequence[Generation], prefixes: Sequence[Sequence[int]]) -> Tensor | None:
        rows = [
            ([Guarded(g.constraints, g.fail)], prefix[g.prompt_length :]) if g.constraints else ([], [])
            for g, prefix in zip(owners, prefixes, strict=True)
        ]
        bitmask = build_bitmask(rows, self.sampler.vocab_size)
        return None if bitmask is None else bitmask.to(self.sampler.device)


def _packed_prefixes(request: Request) -> list["array[int]"]:
    """`request.row_prefixes()` for a loop with no step in flight, as arrays, which copy at the speed of memory."""
    state = request.internals
    prompt = array("i", state.prompt.tobytes())
    if state.beams is not None:
        return [prompt + array("i", path.tobytes()) for path in state.beams.paths([])[: request.num_rows]]
    prefixes = [prompt + sample.packed() for sample in state.live]
    return prefixes + [prefixes[0] + array("i", path) for path in state.draft_paths()]
