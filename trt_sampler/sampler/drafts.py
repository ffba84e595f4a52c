"""Gathers the requests' drafts into a step's inputs."""

import numpy as np
import torch
from torch import Tensor

from trt_sampler.args import Args
from trt_sampler.common import checks
from trt_sampler.common.transfer import upload
from trt_sampler.request import Request
from trt_sampler.sampler.batch import Batch
from trt_sampler.step import StepInputs
from trt_sampler.step.draft_vocabulary import DraftVocabulary


def attach_drafts(
    inputs: StepInputs, batch: Batch, args: Args, vocabulary: DraftVocabulary | None, device: torch.device
) -> None:
    """Fills in `inputs`' draft fields. Raises before it touches any request."""
    drafted = [
        (at, request, batch.first_entries[at])
        for at, request in enumerate(batch.requests)
        if request.internals.drafts.ids is not None and not request.finished
    ]
    if not drafted:
        return
    for at, request, _ in drafted:
        _check(f"requests[{at}]", request, args, vocabulary, device)

    size, depth = len(batch.host_slots), max(len(request.draft_ids) for _, request, _ in drafted)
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
        if request.draft_probs is not None:
            probs[entry] = request.draft_probs.float().contiguous()

    inputs.draft_ids = upload(ids, device)
    if on_device:
        narrowed = torch.cat(on_device).long().clamp(-1, args.vocab_size).int()
        inputs.draft_ids.view(-1).index_copy_(0, upload(places, device, torch.int64), narrowed)
    if any(request.draft_parents is not None for _, request, _ in drafted):
        inputs.draft_parents = upload(parents, device)
    if any(entry is not None for entry in probs):
        inputs.draft_probs = probs
        inputs.draft_columns = None if vocabulary is None else vocabulary.columns


def _check(name: str, request: Request, args: Args, vocabulary: DraftVocabulary | None, device: torch.device) -> None:
    drafts, params = request.draft_ids, request.params
    if params.use_beam_search or params.num_slots > 1:
        cause = "beam search" if params.use_beam_search else f"n={params.n}, best_of={params.best_of}"
        raise ValueError(f"{name}.draft_ids cannot be used with {cause}")
    checks.within_limit(f"{name}.draft_ids", len(drafts), "max_draft_len", args.max_draft_len)
    if isinstance(drafts, Tensor) and drafts.device != device:
        raise ValueError(f"{name}.draft_ids must be on device {device}, got {drafts.device}")
    request.internals.drafts.check_parents(f"{name}.draft_parents")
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
