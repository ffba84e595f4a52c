"""Gathers the requests' drafts into a step's inputs, and holds a drafter's vocabulary map."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trt_sampler.args import Args
from trt_sampler.common import checks
from trt_sampler.common.transfer import upload
from trt_sampler.request import Request
from trt_sampler.sampler.batch import Plan
from trt_sampler.step import StepInputs


class DraftVocabulary:
    """A drafter's own vocabulary: `target_ids[column]` and its inverse, `columns[target id]` or -1."""

    def __init__(self, draft_to_target: Sequence[int] | Tensor, vocab_size: int, device: torch.device) -> None:
        ids = checks.integers("draft_to_target", draft_to_target, 0, vocab_size - 1)
        if not ids or len(set(ids)) < len(ids):
            raise ValueError(f"draft_to_target must list distinct target ids, got {len(set(ids))} among {len(ids)}")
        columns = np.full(vocab_size, -1)
        columns[list(ids)] = np.arange(len(ids))
        self.size = len(ids)
        self.target_ids = upload(ids, device, torch.int64)
        self.columns = upload(columns, device)

    def check_width(self, name: str, rows: Tensor) -> None:
        if rows.shape[-1] != self.size:
            raise ValueError(
                f"{name} must have a column for each of draft_to_target's {self.size} ids, got {rows.shape[-1]}"
            )


def attach_drafts(
    batch: StepInputs, plan: Plan, args: Args, vocabulary: DraftVocabulary | None, device: torch.device
) -> None:
    """Fills in `batch`'s draft fields. Raises before it touches any request."""
    drafted = [
        (at, request, plan.first_entries[at])
        for at, request in enumerate(plan.requests)
        if request._drafts is not None and not request.finished
    ]
    if not drafted:
        return
    for at, request, _ in drafted:
        _check(f"requests[{at}]", request, args, vocabulary, device)

    size, depth = len(plan.host_slots), max(len(request.draft_ids) for _, request, _ in drafted)
    ids = np.full((size, depth), -1, np.int32)
    parents = np.tile(np.arange(-1, depth - 1, dtype=np.int32), (size, 1))
    probs: list[Tensor | None] = [None] * size
    on_device: list[Tensor] = []
    places: list[int] = []
    for _, request, entry in drafted:
        drafts = request.draft_ids
        if isinstance(drafts, Tensor):
            on_device.append(drafts)
            places += range(entry * depth, entry * depth + len(drafts))
        else:
            ids[entry, : len(drafts)] = [draft if 0 <= draft < args.vocab_size else -1 for draft in drafts]
        if request.draft_parents is not None:
            parents[entry, : len(drafts)] = request.draft_parents
        elif request.draft_probs is not None:
            probs[entry] = request.draft_probs.float().contiguous()

    batch.draft_ids = upload(ids, device)
    if on_device:
        narrowed = torch.cat(on_device).long().clamp(-1, args.vocab_size).int()
        batch.draft_ids.view(-1).index_copy_(0, upload(places, device, torch.int64), narrowed)
    if any(request.draft_parents is not None for _, request, _ in drafted):
        batch.draft_parents = upload(parents, device)
    if any(entry is not None for entry in probs):
        batch.draft_probs = probs
        batch.draft_columns = None if vocabulary is None else vocabulary.columns


def _check(name: str, request: Request, args: Args, vocabulary: DraftVocabulary | None, device: torch.device) -> None:
    drafts, params = request.draft_ids, request.params
    if params.use_beam_search or params.num_slots > 1:
        cause = "beam search" if params.use_beam_search else f"n={params.n}, best_of={params.best_of}"
        raise ValueError(f"{name}.draft_ids cannot be used with {cause}")
    checks.within_limit(f"{name}.draft_ids", len(drafts), "max_draft_len", args.max_draft_len)
    if isinstance(drafts, Tensor) and drafts.device != device:
        raise ValueError(f"{name}.draft_ids must be on device {device}, got {drafts.device}")
    request._check_draft_parents(f"{name}.draft_parents")
    if request.draft_probs is not None:
        probs, field = request.draft_probs, f"{name}.draft_probs"
        checks.tensor(
            field, probs, (len(drafts), None), device, (*checks.FLOAT_DTYPES, torch.float64), contiguous=False
        )
        if vocabulary is not None:
            vocabulary.check_width(field, probs)
        elif probs.shape[1] != args.vocab_size:
            raise ValueError(
                f"{field} must have vocab_size={args.vocab_size} columns, got {probs.shape[1]}: "
                "a drafter with another vocabulary needs a draft_to_target map"
            )
