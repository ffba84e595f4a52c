"""The tensor-level core: the slot table, the backend and the router. It knows slots, and no requests."""

import hashlib
import os
import secrets
from collections import defaultdict
from collections.abc import Callable, Sequence

from torch import Tensor

from trt_sampler.args import Args
from trt_sampler.backends import BackendConfig, make_backend, resolve_device
from trt_sampler.layout import Acceptance, DraftKind
from trt_sampler.sampler.routing import Router
from trt_sampler.step import SlotTable, StepInputs, StepOutputs
from trt_sampler.step.checks import check_outputs
from trt_sampler.step.draft_vocabulary import DraftVocabulary
from trt_sampler.step.sizing import most_edits

Run = Callable[[StepInputs, StepOutputs], None]

_DRAFT_KINDS = {"auto": DraftKind.FITTED, "rejection": DraftKind.TEMPERED, "block": DraftKind.TEMPERED}


class Core:
    """What a `TorchSampler`, its speculative workers and its shards share.

    repair:          set while a call changes several things. If the call is interrupted, it finishes or undoes them.
    device_is_ahead: whether a tensor-level step has run, or been captured. Its tokens reach no `Request`.
    draft_kind:      how a worker draws drafts, unless its caller asks for their probabilities.
    """

    def __init__(self, args: Args, draft_to_target: Sequence[int] | Tensor | None) -> None:
        self.device = device = resolve_device(args.device)
        self._seeds = defaultdict[int, int](lambda: secrets.randbits(63) if args.seed is None else args.seed)
        self.repair: Callable[[], None] | None = None
        self.device_is_ahead = False
        self.draft_kind = _DRAFT_KINDS.get(args.acceptance, DraftKind.SHARED)
        config = BackendConfig(
            vocab_size=args.vocab_size,
            num_slots=args.max_num_sequences,
            max_drafts=args.max_draft_len,
            max_edits=most_edits(args),
            max_beam_candidates=args.max_beam_width + args.max_stop_words,
            acceptance=Acceptance.named(args.acceptance),
            relaxed_top_n=args.relaxed_topk,
            relaxed_margin=args.relaxed_delta,
        )
        self.table = SlotTable(args, device)
        self.backend = make_backend(config, device, self.table)
        self._router = Router(args, self.table, self.derive_seed(-1)) if args.backend == "flashinfer" else None
        self.draft_vocabulary = (
            None if draft_to_target is None else DraftVocabulary(draft_to_target, args.vocab_size, device)
        )

    def __del__(self) -> None:
        if hasattr(self, "backend"):
            self.backend.wait_for_launches(own_stream=False)

    @property
    def seed(self) -> int:
        """Without `Args.seed` each process has its own, so that a forked child does not repeat its parent's draws."""
        return self._seeds[os.getpid()]

    def derive_seed(self, number: int) -> int:
        digest = hashlib.blake2b(f"{self.seed % 2**64}:{number}".encode(), digest_size=8).digest()
        return int.from_bytes(digest, "little") >> 1

    def require_consistent(self) -> None:
        if self.repair is not None:
            raise RuntimeError("an earlier call to this sampler was interrupted: call drain() to repair what it left")

    def run_tensor_step(self, run: Run, inputs: StepInputs, out: StepOutputs) -> None:
        """A tensor-level step, from checked inputs into the caller's outputs, which may have more entries."""
        out = check_outputs(out, inputs.slots.shape[0], inputs.num_nodes, self.device)
        self.require_consistent()
        self.device_is_ahead = True
        run(inputs, out)

    def sample(self, inputs: StepInputs, out: StepOutputs) -> None:
        """One step, on checked tensors."""
        self.backend.sample(inputs, out, None if self._router is None else self._router.draw(inputs))
