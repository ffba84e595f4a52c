"""Checks a step's tensors before anything is launched. Shapes are checked here, values on the device."""

from dataclasses import fields, replace

import torch
from torch import Tensor

from trt_sampler.args import Args
from trt_sampler.common import checks
from trt_sampler.common.bitmask import bitmask_width
from trt_sampler.common.constants import MAX_SORTED
from trt_sampler.layout import BeamColumn, StatusRow
from trt_sampler.step.tensors import StepInputs, StepOutputs


def as_int32_ids(ids: Tensor | None) -> Tensor | None:
    """Ids as the kernel takes them, so that none wraps into the vocabulary. Contiguous int32 ones cost no launch."""
    if not isinstance(ids, Tensor):
        return ids
    return ids.clamp(-1, checks.INT32_MAX).int().contiguous() if ids.dtype == torch.int64 else ids.contiguous()


def check_logits(logits: Tensor, rows: int | None, min_width: int, device: torch.device) -> Tensor:
    """Returns the logits with a last stride of 1."""
    if isinstance(logits, Tensor) and logits.ndim != 2:
        raise ValueError(f"logits must have shape [rows, vocab], with all drafts as rows, got {list(logits.shape)}")
    checks.tensor("logits", logits, (None, None), device, checks.FLOAT_DTYPES, contiguous=False)
    height, width = logits.shape
    if rows is not None and height != rows:
        raise ValueError(f"logits must have {rows} rows, one for each sequence and draft, got shape {[height, width]}")
    if width < min_width:
        raise ValueError(f"logits must have vocab_size={min_width} columns or more, got shape {[height, width]}")
    return logits if logits.stride(1) == 1 else logits.contiguous()


def check_inputs(
    batch: StepInputs, args: Args, device: torch.device, *, shard: bool = False, proposing: bool = False
) -> StepInputs:
    """Returns the inputs as the kernels take them; `batch` itself is not changed."""
    checks.instance("batch", batch, StepInputs)
    checks.tensor("slots", batch.slots, (None,), device)
    size = batch.slots.shape[0]
    if batch.draft_ids is not None:
        checks.tensor("draft_ids", batch.draft_ids, (size, None), device)
        checks.within_limit("draft_ids", batch.draft_ids.shape[1], "max_draft_len", args.max_draft_len)
    rows = None
    if batch.logits_rows is None:
        rows = size if proposing else size * batch.num_nodes
    else:
        checks.tensor("logits_rows", batch.logits_rows, (size,), device)
    if shard:
        checks.integer("vocab_offset", batch.vocab_offset)
    elif batch.vocab_offset:
        raise ValueError(f"vocab_offset={batch.vocab_offset} marks a shard, which only nominate() takes")
    if batch.logits_map is not None and not proposing:
        raise ValueError("logits_map is for a drafter's logits, which only sample_draft_tokens() takes")
    logits = check_logits(batch.logits, rows, 0 if shard or batch.logits_map else args.vocab_size, device)
    if batch.bitmask is not None:
        check_bitmask(batch.bitmask, len(logits), args.vocab_size, device)
    check_processed(batch.processed_logits, batch.processed_rows, logits.shape[0], args.vocab_size, device)
    if batch.draft_parents is not None:
        checks.tensor("draft_parents", batch.draft_parents, (size, batch.num_nodes - 1), device)
    if batch.draft_distributions is not None:
        batch = _check_draft_distributions(batch, args.vocab_size, device)
    return batch if logits is batch.logits else replace(batch, logits=logits)


def check_outputs(out: StepOutputs, size: int, nodes: int, device: torch.device) -> StepOutputs:
    """Returns outputs of exactly `size` entries: `out`, or views of its first entries."""
    checks.instance("out", out, StepOutputs)
    checks.tensor("new_tokens", out.new_tokens, (None,), device)
    if (room := out.new_tokens.shape[0]) < size:
        raise ValueError(f"new_tokens must have shape [{size}] or more entries, got [{room}]")
    for name, value, shape in (
        ("status", out.status, (len(StatusRow), room)),
        ("accepted_tokens", out.accepted_tokens, (room, nodes)),
        ("accepted_nodes", out.accepted_nodes, (room, nodes)),
        ("scores", out.scores, (room * nodes, None)),
        ("kept_ids", out.kept_ids, (room * nodes, None)),
        ("beams", out.beams, (room, len(BeamColumn))),
    ):
        if value is not None:
            checks.tensor(name, value, shape, device)
    if out.scores is not None:
        checks.integer("num_top", out.num_top, 0, MAX_SORTED)
        if out.scores.shape[1] < out.named_at:
            raise ValueError(f"scores must have {out.named_at} columns or more, got {out.scores.shape[1]}")
    if out.kept_ids is not None and (out.scores is None or out.kept_ids.shape[1] > MAX_SORTED):
        raise ValueError(f"kept_ids needs scores, and at most {MAX_SORTED} columns; got {out.kept_ids.shape[1]}")
    if room == size:
        return out
    views = {
        field.name: part[:, :size] if field.name == "status" else part[: size * (len(part) // room)]
        for field in fields(out)
        if isinstance(part := getattr(out, field.name), Tensor)
    }
    return StepOutputs(num_top=out.num_top, **views)


def check_bitmask(bitmask: Tensor, rows: int, vocab_size: int, device: torch.device) -> None:
    checks.tensor("bitmask", bitmask, (rows, None), device)
    if bitmask.shape[1] < bitmask_width(vocab_size):
        raise ValueError(f"bitmask must have {bitmask_width(vocab_size)} columns or more, got {bitmask.shape[1]}")


def check_processed(
    logits: Tensor | None, places: Tensor | None, rows: int, vocab_size: int, device: torch.device
) -> None:
    if logits is not None or places is not None:
        checks.tensor("processed_logits", logits, (None, vocab_size), device, (torch.float32,))
        checks.tensor("processed_rows", places, (rows,), device)


def _check_draft_distributions(batch: StepInputs, vocab_size: int, device: torch.device) -> StepInputs:
    if batch.draft_ids is None or (batch.draft_probs is not None and batch.draft_logits is not None):
        raise ValueError("give draft_ids, with either draft_probs or draft_logits")
    name = "draft_logits" if batch.draft_probs is None else "draft_probs"
    given = getattr(batch, name)
    size, drafts = batch.draft_ids.shape
    if isinstance(given, Tensor):
        checks.tensor(name, given, (size, drafts, None), device, checks.FLOAT_DTYPES, contiguous=False)
        widths = {given.shape[2]}
        if given.stride(2) != 1:
            batch = replace(batch, **{name: given.contiguous()})  # type: ignore[arg-type]
    else:
        if name == "draft_logits" or len(given) != size:
            raise checks.wrong_type(name, given, f"a tensor, or for draft_probs a list of {size} entries")
        for entry in given:
            if entry is not None:
                checks.tensor(name, entry, (None, None), device, (torch.float32,))
        widths = {entry.shape[1] for entry in given if entry is not None}
    if len(widths) > 1:
        raise ValueError(f"{name} must have one width in a step, got {sorted(widths)}")
    if batch.draft_columns is not None:
        checks.tensor("draft_columns", batch.draft_columns, (vocab_size,), device)
    elif widths - {vocab_size}:
        raise ValueError(
            f"{name} has {widths.pop()} columns, not vocab_size={vocab_size}: "
            "a drafter with another vocabulary needs a draft_to_target map"
        )
    return batch
