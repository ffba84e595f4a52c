"""`TorchSampler`: requests in, requests updated."""

from collections.abc import Sequence
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from trt_sampler import sampling_utils
from trt_sampler.args import Args as SamplerArgs
from trt_sampler.backends import resolve_device
from trt_sampler.common import checks
from trt_sampler.common.constants import MAX_SORTED
from trt_sampler.common.nvtx import ranged
from trt_sampler.common.transfer import snapshot, upload
from trt_sampler.params import SamplingParams
from trt_sampler.request import Request
from trt_sampler.sampler.batch import Batch
from trt_sampler.sampler.core import Core
from trt_sampler.sampler.drafts import attach_drafts
from trt_sampler.sampler.loop import StepLoop
from trt_sampler.sampler.pending_step import SampleState
from trt_sampler.sampler.processors import attach_processed_rows, require_processed_rows
from trt_sampler.sampler.prompt_scores import score_prompt
from trt_sampler.sampler.rows import attach_rows, taking_part
from trt_sampler.step import StepInputs, StepOutputs
from trt_sampler.step.checks import check_bitmask, check_inputs, check_logits
from trt_sampler.step.outputs import OutputLayout, step_layout


class TorchSampler:
    """Turns batches of logits into tokens, each request with its own settings.

    Whatever can fail for want of software, hardware or memory fails here: ImportError without FlashInfer
    0.6.4 or later, RuntimeError without a GPU, the extension or FlashInfer's kernels.

    draft_to_target: for a drafter with its own vocabulary, the target's id for each of its columns.

    Use a sampler from one thread at a time, and on one CUDA stream or on streams that you order yourself.
    `core` is for this package's workers and shards, and is no part of the API.
    """

    Args = SamplerArgs
    _warms_up_flashinfer = True
    _takes_shards = False

    def __init__(self, args: SamplerArgs, *, draft_to_target: Sequence[int] | Tensor | None = None) -> None:
        sampling_utils.require_flashinfer()
        if not isinstance(args, SamplerArgs):
            raise checks.wrong_type("args", args, "a TorchSampler.Args")
        self.args = args
        self.vocab_size = args.vocab_size
        if self._warms_up_flashinfer and args.backend == "auto":  # the other backend launches all that it needs
            device = resolve_device(args.device)
            sampling_utils.warm_up_flashinfer(device, args.vocab_size, on_build_failure=args.on_build_failure)
        try:
            with torch.inference_mode(False):  # tensors made in inference mode could not be written outside it
                self.core = Core(args, draft_to_target)
                self._loop = StepLoop(
                    args, self.core, self._largest_outputs(args.max_num_sequences, args.max_draft_len).size
                )
        except torch.OutOfMemoryError as error:
            raise torch.OutOfMemoryError(
                f"the device has no room for a sampler with max_num_sequences={args.max_num_sequences} and "
                f"max_seq_len={args.max_seq_len}: lower those, or the limits on lists in Args. {error}"
            ) from None
        self.device, self.draft_vocabulary = self.core.device, self.core.draft_vocabulary

    def __reduce__(self) -> NoReturn:
        """The records and the backend hold addresses, which a copy would share or lose."""
        raise TypeError("a TorchSampler cannot be pickled or copied, nor a request that it holds: preempt it first")

    @property
    def seed(self) -> int:
        """What the seeds of requests without one are derived from."""
        return self.core.seed

    @property
    def num_free_slots(self) -> int:
        return self.core.table.num_free

    @ranged
    def add_request(self, request: Request) -> None:
        """Checks a request and gives it slots; one that was preempted goes on where it stopped.

        With `max_tokens=0`, or with `output_ids` that end it, it ends at once. Raises NoFreeSlots or another
        ValueError, and then changes nothing. Never waits for the device.
        """
        self._loop.add(checks.instance("request", request, Request))

    def cancel(self, request: Request) -> None:
        """Ends a request, which keeps what `update_requests` has given it, and frees its slots."""
        self._loop.cancel(checks.instance("request", request, Request))

    def stop(self, request: Request, index: int) -> None:
        """Ends the sample whose `SequenceOutput.index` this is with STOP_WORDS. The others go on.

        It keeps what `update_requests` has given it, and takes no row in later steps. A sample that has ended stays
        as it is. Raises ValueError for a running beam search. Never waits for the device.
        """
        self._loop.stop(checks.instance("request", request, Request), index)

    def update_params(self, request: Request, params: SamplingParams) -> None:
        """Replaces a request's settings from the next step launched. It keeps its slots, seed, tokens and scores.

        Raises ValueError, and then changes nothing: for what `add_request` would refuse, for beams, for a change to
        `n`, `best_of`, `seed` or the scores asked for, and for a lower `max_tokens` that the steps in flight may reach.
        A finished request stays as it is. It waits for the device only to lower `max_tokens` after tensor-level steps.
        """
        checks.instance("request", request, Request)
        self._loop.update_params(request, checks.instance("params", params, SamplingParams))

    def preempt(self, request: Request) -> None:
        """Frees a request's slots without ending it. Its tokens in flight are drawn again after `add_request`.

        Once this sampler has made a tensor-level step, it waits for the device, to fetch the tokens of such steps.
        """
        self._loop.preempt(checks.instance("request", request, Request))

    @ranged
    def sample_async(
        self,
        requests: Sequence[Request],
        logits: Tensor,
        *,
        bitmask: Tensor | None = None,
        logits_rows: Sequence[int] | Tensor | np.ndarray | None = None,
    ) -> SampleState:
        """Launches one step. It waits for the device only for a logits processor whose prefix is in flight.

        logits:      [rows, >= vocab_size], with `request.num_rows` rows for each request, in order. Read only.
        bitmask:     [rows, >= ceil(vocab_size / 32)] int32 in xgrammar's layout, on the device or the host.
        logits_rows: on the host: for each of the requests' rows, in order, its row in `logits` and `bitmask`, which
                     may then have any number. Rows may be shared. A request with -1 for all its rows is left out.

        Raises ValueError on a wrong shape, dtype, device or draft, and then changes nothing.
        """
        rows = None
        if logits_rows is not None:
            requests, rows = taking_part(requests, logits_rows)
        batch = self._loop.batch_for(requests)
        logits = self._checked_logits(logits, batch.num_rows if rows is None else None)
        if bitmask is not None:
            if isinstance(bitmask, Tensor):
                bitmask = snapshot(bitmask, self.device, bitmask.dtype)
            check_bitmask(bitmask, logits.shape[0], self.vocab_size, self.device)
        inputs = StepInputs(
            logits=logits,
            slots=batch.slots,
            logits_rows=batch.logits_rows,
            bitmask=bitmask,
            host_slots=batch.host_slots,
        )
        if rows is not None:
            attach_rows(inputs, batch, rows)
        failures: dict[int, str] = {}
        if not batch.is_plain:
            attach_drafts(inputs, batch, self.args, self.draft_vocabulary, self.device)
            failures = self._run_processors(inputs, batch)
        return self._loop.launch(batch, inputs, failures, self._sample)

    @ranged
    def update_requests(self, state: SampleState) -> None:
        """Waits for this step alone, appends its results, and frees the slots of requests that finished."""
        self._loop.update(state)

    def drain(self) -> None:
        """Delivers every step in flight, and repairs what an interrupted call left.

        A state that it has delivered may still be passed to `update_requests`, which then does nothing.
        """
        self._loop.drain()

    @ranged
    def step(self, batch: StepInputs, out: StepOutputs) -> None:
        """Chooses each slot's tokens and commits them to the state on the device, in one launch.

        Graph-safe with backend="auto": current stream, no allocation, no sync. The values in the tensors and
        the requests in the slots may change between replays. The requests are not updated: read `out`, and
        `cancel` a request to free its slots. Raises ValueError before the launch on a wrong tensor.

        `out` may have more entries than the batch, of which it writes the first.
        """
        batch = check_inputs(batch, self.args, self.device, shard=self._takes_shards)
        require_processed_rows(batch, self.core.table)
        self.core.run_tensor_step(self._sample, batch, out)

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
        self.core.require_consistent()
        self.core.backend.nominate(batch, candidates)

    def commit(self, batch: StepInputs, candidates: Tensor, out: StepOutputs) -> None:
        """The other half: picks among the shards' `candidates`, [shards, B * G, 1 + K, 2], and commits.

        Drafts are verified strictly, and no scores are computed: in `out`, they become NaN and -1.
        """
        batch = check_inputs(batch, self.args, self.device, shard=True)
        self._check_candidates(batch, candidates, (None,))
        self.core.run_tensor_step(lambda inputs, first: self.core.backend.elect(inputs, candidates, first), batch, out)
        if out.scores is not None:
            out.scores[: len(batch.slots) * batch.num_nodes].fill_(-1)  # these bits are a NaN too

    def score_prompt(self, request: Request, logits: Tensor, *, start: int = 0) -> StepOutputs:
        """Fills `request.prompt_logprobs` from the logits of prompt positions `start` onwards, in any chunks.

        Row i scores token `start + i + 1`; the row of the prompt's last token is ignored. Logprobs are raw, or
        tempered for the other modes. Returns them as tensors too, and never waits for the device.
        """
        return score_prompt(self.core.backend, request, logits, start, self.vocab_size, self.device)

    def get_cache_indirection(self, request: Request) -> Tensor:
        """For a beam request, int32 [beams, tokens] on the device, with the steps in flight and no sync.

        Entry [b, t] is the row, of the step that took token t as its input, whose KV cache holds position t of
        beam b: 0 throughout the prompt. A dead beam's entries are `BEAM_SEARCH_PAD_TOKEN`.
        """
        state = checks.instance("request", request, Request).internals
        if state.loop is not self._loop or state.beams is None:
            raise ValueError("get_cache_indirection needs a running beam request of this sampler")
        length = len(state.prompt) + state.beams.launched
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
        self.core.require_consistent()
        self.core.backend.trace_beams(slots, out)

    # A `ShardedSampler` overrides these three.

    def _checked_logits(self, logits: Tensor, rows: int | None) -> Tensor:
        return check_logits(logits, rows, self.vocab_size, self.device)

    def _run_processors(self, inputs: StepInputs, batch: Batch) -> dict[int, str]:
        return attach_processed_rows(inputs, batch, self.vocab_size)

    def _sample(self, inputs: StepInputs, out: StepOutputs) -> None:
        self.core.sample(inputs, out)

    def _largest_outputs(self, size: int, num_drafts: int, scores: bool = True) -> OutputLayout[StepOutputs]:
        args = self.args
        widths = (args.max_logprobs, args.max_logprob_token_ids, args.max_kept_ids) if scores else (0, 0, 0)
        return step_layout(size, 1 + num_drafts, scores, *widths, True)

    def _check_candidates(self, batch: StepInputs, candidates: Tensor, shards: tuple[None, ...]) -> None:
        checks.tensor("candidates", candidates, (*shards, len(batch.slots) * batch.num_nodes, None, 2), self.device)
        each = candidates.shape[-2] - 1
        total = each * (len(candidates) if shards else 1)
        if each < 2 or not 0 < total <= MAX_SORTED:
            raise ValueError(
                f"candidates must hold 2 or more a shard and {MAX_SORTED} at most, got {list(candidates.shape)}"
            )


class SamplerWithoutWarmUp(TorchSampler):
    """For this package's own loops, which call no op. It builds FlashInfer's kernels only if its backend needs them."""

    _warms_up_flashinfer = False
