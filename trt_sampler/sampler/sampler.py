"""`TorchSampler`: requests in, requests updated."""

import hashlib
import secrets
from collections import deque
from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

from trt_sampler import backends, sampling_utils
from trt_sampler.args import MAX_SORTED
from trt_sampler.args import Args as SamplerArgs
from trt_sampler.common import checks
from trt_sampler.common.transfer import upload
from trt_sampler.layout import FinishReason, Flag, Mode
from trt_sampler.request import Request
from trt_sampler.request.beam_log import BeamStep
from trt_sampler.request.outputs import SequenceOutput
from trt_sampler.sampler.batch import Plan
from trt_sampler.sampler.drafts import DraftVocabulary, attach_drafts
from trt_sampler.sampler.processors import attach_processed_rows
from trt_sampler.sampler.prompt_scores import prompt_job
from trt_sampler.sampler.routing import Router, is_plain
from trt_sampler.sampler.sample_state import SampleState
from trt_sampler.state import SlotTable
from trt_sampler.step import Job, StepInputs, StepOutputs
from trt_sampler.step.checks import check_bitmask, check_inputs, check_logits, check_outputs
from trt_sampler.step.output_buffer import OutputBuffer, output_buffer


class TorchSampler:
    """Turns batches of logits into tokens, each request with its own settings.

    Whatever can fail for want of software, hardware or memory fails here: ImportError without FlashInfer
    0.6.4 or later, RuntimeError without a GPU, the extension or FlashInfer's kernels.

    draft_to_target: for a drafter with its own vocabulary, the target's id for each of its columns.

    Use a sampler from one thread at a time, and on one CUDA stream or on streams that you order yourself.
    """

    Args = SamplerArgs

    def __init__(self, args: SamplerArgs, *, draft_to_target: Sequence[int] | Tensor | None = None) -> None:
        sampling_utils.require_flashinfer()
        if not isinstance(args, SamplerArgs):
            raise checks.wrong_type("args", args, "a TorchSampler.Args")
        self.args = args
        self.vocab_size = args.vocab_size
        self.device = device = backends.resolve_device(args.device)
        self.seed = secrets.randbits(63) if args.seed is None else args.seed
        routed = args.backend == "flashinfer"
        self.flashinfer_works = device.type == "cpu" or sampling_utils.warm_up_flashinfer(
            device,
            args.vocab_size,
            on_build_failure=args.on_build_failure,
            needed_by='backend="flashinfer"' if routed else None,
        )
        # Tensors made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            self._table = SlotTable(args, device)
            self._kernels = backends.make_kernels(args, self._table.records, self._table.beam_parents)
            self._router = Router(args, self._table, self._derive_seed(-1)) if routed else None
            largest = self._largest_outputs(args.max_num_sequences, args.max_draft_len)
            self._mailboxes = [self._kernels.make_mailbox(largest.words) for _ in range(args.max_steps_in_flight)]
        self.draft_vocabulary = (
            None if draft_to_target is None else DraftVocabulary(draft_to_target, args.vocab_size, device)
        )
        self._holders: dict[int, Request] = {}
        self._in_flight: deque[SampleState] = deque()
        self._plan: Plan | None = None
        self._admitted = 0

    def __reduce__(self) -> NoReturn:
        """The records and the kernels hold addresses, which a copy would share or lose."""
        raise TypeError("a TorchSampler cannot be pickled or copied, nor a request that it holds: preempt it first")

    @property
    def num_free_slots(self) -> int:
        return self._table.num_free

    def add_request(self, request: Request) -> None:
        """Checks a request and gives it slots; one that was preempted goes on where it stopped.

        Raises NoFreeSlots or another ValueError, and then changes nothing. Never waits for the device.
        """
        checks.instance("request", request, Request)
        if request.finished or request.slots:
            raise ValueError(f"the request has already {'finished' if request.finished else 'been added'}")
        params, progress = request.params, request._progress()
        record = self._table.encode(params, request._prompt, progress)
        if self._router is not None and not request._processors and is_plain(record.header, params):
            record.header.flags |= Flag.PLAIN
        seed = self._derive_seed(self._admitted) if request.seed is None else checks.seed("seed", request.seed)
        slots = self._table.admit(record, params, seed, progress)
        self._admitted += not request._ever_added
        request.seed = seed
        request._enter(self, slots)
        for slot in slots:
            self._holders[slot] = request
        if self._router is not None:
            self._router.admit(slots, record.header)

    def cancel(self, request: Request) -> None:
        """Ends a request, which keeps what `update_requests` has given it, and frees its slots."""
        if checks.instance("request", request, Request).slots:
            self._release(request)
        if not request.finished:
            request._end(FinishReason.CANCELLED)

    def preempt(self, request: Request) -> None:
        """Frees a request's slots without ending it. Its tokens in flight are drawn again after `add_request`."""
        if checks.instance("request", request, Request).slots:
            self._release(request)
            request._leave()

    def sample_async(
        self, requests: Sequence[Request], logits: Tensor, *, bitmask: Tensor | None = None
    ) -> SampleState:
        """Launches one step. It waits for the device only for a logits processor whose prefix is in flight.

        logits:  [rows, >= vocab_size], with `request.num_rows` rows for each request, in order. Read only.
        bitmask: [rows, >= ceil(vocab_size / 32)] int32 in xgrammar's layout, on the device or the host.

        Raises ValueError on a wrong shape, dtype, device or draft, and then changes nothing.
        """
        if not self._mailboxes:
            raise RuntimeError(f"max_steps_in_flight={len(self._in_flight)} steps are in flight: call update_requests")
        plan = self._plan_for(requests)
        logits = check_logits(logits, plan.num_rows, self._min_logits_width, self.device)
        if isinstance(bitmask, Tensor):
            bitmask = bitmask.to(self.device, non_blocking=self.device.type == "cuda").contiguous()
        if bitmask is not None:
            check_bitmask(bitmask, plan.num_rows, self.vocab_size, self.device)
        batch = StepInputs(
            logits=logits,
            slots=plan.slots,
            logits_rows=plan.logits_rows,
            bitmask=bitmask,
            host_slots=plan.host_slots,
        )
        failures: dict[int, str] = {}
        if not plan.reusable:
            attach_drafts(batch, plan, self.args, self.draft_vocabulary, self.device)
            failures = self._run_processors(batch, plan)
        layout = output_buffer(
            len(plan.host_slots),
            batch.num_nodes,
            plan.wants_scores,
            plan.num_top,
            plan.num_named,
            self.args.max_kept_ids if plan.wants_kept else 0,
            bool(plan.beams),
        )
        buffer, out = layout.allocate(self.device)
        self._run_planned(batch, out)

        mailbox = self._mailboxes.pop()
        mailbox.post(buffer)
        if not plan.reusable:
            for request in plan.requests:
                request._launched()
        state = SampleState(plan, out, layout, mailbox, failures)
        self._in_flight.append(state)
        return state

    def update_requests(self, state: SampleState) -> None:
        """Waits for this step alone, appends its results, and frees the slots of requests that finished."""
        if not self._in_flight or state is not self._in_flight[0]:
            raise ValueError("state is not this sampler's oldest step in flight: pass each state once, in order")
        changed, ended = state._deliver(self._holders)
        self._mailboxes.append(self._in_flight.popleft()._mailbox)
        if changed:
            self._plan = None
        for request, reason in ended.items():
            self._release(request)
            request._end(reason)

    def step(self, batch: StepInputs, out: StepOutputs) -> None:
        """Chooses each slot's tokens and commits them to the state on the device, in one launch.

        Graph-safe with backend="auto": current stream, no allocation, no sync. The values in the tensors and
        the requests in the slots may change between replays. The requests are not updated: read `out`, and
        `cancel` a request to free its slots. Raises ValueError before the launch on a wrong tensor.
        """
        batch = check_inputs(batch, self.args, self.device)
        check_outputs(out, batch.slots.shape[0], batch.num_nodes, self.device)
        self._launch(batch, out)

    def make_outputs(self, size: int, *, num_drafts: int = 0, scores: bool = True) -> StepOutputs:
        """Allocates outputs for `step`, for `size` entries and any settings that `Args` allows."""
        size = checks.integer("size", size)
        num_drafts = checks.integer("num_drafts", num_drafts, 0, self.args.max_draft_len)
        return self._largest_outputs(size, num_drafts, scores).allocate(self.device)[1]

    def nominate(self, batch: StepInputs, candidates: Tensor) -> None:
        """The choosing half of `step`, for a vocabulary shard: lists the tokens that could win. Changes no state.

        batch.logits holds the columns from `batch.vocab_offset` on. `candidates` is int32 [B * G, 1 + K, 2], with
        2 <= K. It serves greedy rows, temperature alone, and any filters with top_k <= K; `commit` fails others.
        """
        batch = check_inputs(batch, self.args, self.device, shard=True)
        self._check_candidates(batch, candidates, ())
        self._kernels.run(Job(Mode.NOMINATE, batch, StepOutputs(new_tokens=batch.slots), candidates=candidates))

    def commit(self, batch: StepInputs, candidates: Tensor, out: StepOutputs) -> None:
        """The other half: picks among the shards' `candidates`, [shards, B * G, 1 + K, 2], and commits.

        Drafts are verified strictly, and `out.scores` is not written.
        """
        batch = check_inputs(batch, self.args, self.device, shard=True)
        self._check_candidates(batch, candidates, (None,))
        check_outputs(out, batch.slots.shape[0], batch.num_nodes, self.device)
        self._kernels.run(Job(Mode.ELECT, batch, out, candidates=candidates))

    def score_prompt(self, request: Request, logits: Tensor, *, start: int = 0) -> StepOutputs:
        """Fills `request.prompt_logprobs` from the logits of prompt positions `start` onwards, in any chunks.

        Row i scores token `start + i + 1`; the row of the prompt's last token is ignored. Logprobs are raw, or
        tempered for the other modes. Returns them as tensors too, and never waits for the device.
        """
        job = prompt_job(request, logits, start, self.vocab_size, self.device)
        self._kernels.run(job)
        request._prompt_scores.add(start + 1, job.out)
        return job.out

    def get_cache_indirection(self, request: Request) -> Tensor:
        """For a beam request, int32 [beams, tokens] on the device, with the steps in flight and no sync.

        Entry [b, t] is the row, of the step that took token t as its input, whose KV cache holds position t of
        beam b: 0 throughout the prompt. A dead beam's entries are `BEAM_SEARCH_PAD_TOKEN`.
        """
        if checks.instance("request", request, Request)._owner is not self or request._beams is None:
            raise ValueError("get_cache_indirection needs a running beam request of this sampler")
        length = len(request._prompt) + request._beams.launched
        out = torch.empty(request.num_rows, length, dtype=torch.int32, device=self.device)
        self.trace_beams(upload(request.slots, self.device), out)
        return out

    def trace_beams(self, slots: Tensor, out: Tensor) -> None:
        """The graph-safe form of `get_cache_indirection`, from all of `request.slots` into int32 [beams, any].

        Positions that the beams have not reached get `BEAM_SEARCH_PAD_TOKEN`.
        """
        checks.tensor("slots", slots, (None,), self.device)
        checks.tensor("out", out, (None, None), self.device)
        if len(out) > len(slots):
            raise ValueError(f"out must have at most a row for each of the {len(slots)} slots, got {len(out)}")
        self._kernels.trace_beams(slots, out)

    def _forget_plan(self) -> None:
        self._plan = None

    def _pending_tokens(self, sequence: SequenceOutput) -> list[int]:
        return [token for state in self._in_flight for token in state._peek_tokens(sequence._tokens)]

    def _pending_beam_steps(self, request: Request) -> list[BeamStep]:
        return [step for state in self._in_flight for step in state._peek_beam_steps(request)]

    @property
    def _min_logits_width(self) -> int:
        return self.vocab_size

    def _run_processors(self, batch: StepInputs, plan: Plan) -> dict[int, str]:
        return attach_processed_rows(batch, plan, self.vocab_size)

    def _run_planned(self, batch: StepInputs, out: StepOutputs) -> None:
        """`step` for tensors that `sample_async` built, and so need no second check."""
        self._launch(batch, out)

    def _launch(self, batch: StepInputs, out: StepOutputs) -> None:
        tokens = None if self._router is None else self._router.draw(batch)
        self._kernels.run(Job(Mode.SAMPLE, batch, out, tokens))

    def _plan_for(self, requests: Sequence[Request]) -> Plan:
        requests = requests if type(requests) is list else checks.items("requests", requests)
        if self._plan is not None and self._plan.requests == requests:
            return self._plan
        plan = Plan(requests.copy(), self, self.device)
        self._plan = plan if plan.reusable else None
        return plan

    def _release(self, request: Request) -> None:
        if request._owner is not self:
            raise ValueError("the request belongs to another sampler")
        self._table.release(request.slots)
        for slot in request.slots:
            del self._holders[slot]
        self._plan = None

    def _derive_seed(self, number: int) -> int:
        digest = hashlib.blake2b(f"{self.seed % 2**64}:{number}".encode(), digest_size=8).digest()
        return int.from_bytes(digest, "little") >> 1

    def _largest_outputs(self, size: int, num_drafts: int, scores: bool = True) -> OutputBuffer:
        args = self.args
        widths = (args.max_logprobs, args.max_logprob_token_ids, args.max_kept_ids) if scores else (0, 0, 0)
        return output_buffer(size, 1 + num_drafts, scores, *widths, True)

    def _check_candidates(self, batch: StepInputs, candidates: Tensor, shards: tuple[None, ...]) -> None:
        checks.tensor("candidates", candidates, (*shards, len(batch.slots) * batch.num_nodes, None, 2), self.device)
        each = candidates.shape[-2] - 1
        total = each * (len(candidates) if shards else 1)
        if each < 2 or not 0 < total <= MAX_SORTED:
            raise ValueError(
                f"candidates must hold 2 or more a shard and {MAX_SORTED} at most, got {list(candidates.shape)}"
            )
