"""Rejection sampling of one request's drafts, in the two calls that TensorRT-LLM makes. They need torch alone.

Their results have sizes or values that the host must know, so unlike every other op they wait for the device.
"""

from collections.abc import Sequence

import torch
from torch import Generator, Tensor

from trt_sampler.common import checks
from trt_sampler.common.transfer import upload
from trt_sampler.ops import torch_impl
from trt_sampler.ops.arguments import checked_generator, checked_rows


def get_rejected_indices(
    draft_probs: Tensor, target_probs: Tensor, generator: Generator | None, draft_tokens: Sequence[int] | Tensor
) -> Tensor:
    """Tests each draft, which passes with chance min(1, target / draft). Returns the failures, as int64 [n, 1].

    draft_probs:  [drafts, vocab], the distributions that the drafts were drawn from.
    target_probs: [>= drafts, vocab], or that with a leading 1.
    generator:    None is the device's default generator.
    draft_tokens: at least one id for each row of `draft_probs`; further ones are padding.

    The indices ascend, so the first is the number of drafts accepted. A draft fails if the target gives it no mass,
    if either row is bad, or if it is the -1 that an op gives for a bad row.
    Raises ValueError on a wrong shape, dtype, device or id.
    """
    draft_probs, target_probs = _checked_pair(draft_probs, target_probs)
    (count, vocab_size), device = draft_probs.shape, draft_probs.device
    ids = checks.integers("draft_tokens", checks.items("draft_tokens", draft_tokens)[:count], -1, vocab_size - 1)
    if len(ids) < count:
        raise ValueError(f"draft_tokens must have an id for each of draft_probs' {count} rows, got {len(ids)}")
    generator, tokens = checked_generator(generator, device), upload(ids, device, torch.int64)
    pair = draft_probs, target_probs[:count]
    drafted, wanted = (probs.gather(1, tokens.clamp(min=0)[:, None])[:, 0].float() for probs in pair)
    passes = torch.rand(count, generator=generator, dtype=torch.float32, device=device) * drafted < wanted
    return (~passes | (tokens < 0) | torch_impl.are_bad(pair[0]) | torch_impl.are_bad(pair[1])).nonzero()


def sample_rejected(draft_probs: Tensor, target_probs: Tensor, generator: Generator | None, num_accepted: int) -> int:
    """The token that replaces draft number `num_accepted`: a draw from max(target - draft, 0) in that row.

    The other arguments are those of `get_rejected_indices`. Where nothing is left of the target, or the draft's row
    is bad, the draw is from the target itself. A bad row of the target gives -1.
    """
    draft_probs, target_probs = _checked_pair(draft_probs, target_probs)
    row = checks.integer("num_accepted", num_accepted, 0, len(draft_probs) - 1)
    draft, target = draft_probs[row : row + 1].float(), target_probs[row : row + 1].float()
    residual = (target - draft).clamp(min=0)
    has_residual = ~torch_impl.are_bad(torch.cat([draft, target, residual])).any()
    return int(torch_impl.multinomial(residual.where(has_residual, target), checked_generator(generator, draft.device)))


def _checked_pair(draft_probs: Tensor, target_probs: Tensor) -> tuple[Tensor, Tensor]:
    if isinstance(target_probs, Tensor) and target_probs.dim() == 3:
        target_probs = target_probs.squeeze(0)
    draft_probs, target_probs = checked_rows("draft_probs", draft_probs), checked_rows("target_probs", target_probs)
    count, vocab_size = draft_probs.shape
    if target_probs.device != draft_probs.device or target_probs.shape[1] != vocab_size or len(target_probs) < count:
        raise ValueError(
            f"target_probs must have shape [>= {count}, {vocab_size}] on {draft_probs.device}, like draft_probs, "
            f"got {list(target_probs.shape)} on {target_probs.device}"
        )
    return draft_probs, target_probs
