"""The map between a drafter's own vocabulary and the target's."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trt_sampler.common import checks
from trt_sampler.common.constants import STRIP
from trt_sampler.common.transfer import upload
from trt_sampler.step.tensors import VocabularyMap

_CHUNK = 32 * STRIP  # the kernel reads whole chunks of strips


class DraftVocabulary:
    """A drafter's own vocabulary: `target_ids[column]` and its inverse, `columns[target id]` or -1.

    `map` is the same as the kernel takes it, to read the drafter's rows at their own width.
    """

    def __init__(self, draft_to_target: Sequence[int] | Tensor, vocab_size: int, device: torch.device) -> None:
        ids = checks.integers("draft_to_target", draft_to_target, 0, vocab_size - 1)
        if not ids or len(set(ids)) < len(ids):
            raise ValueError(
                f"draft_to_target must list distinct target ids, got {len(set(ids))} among {len(ids)}. "
                "A drafter's d2t table holds offsets: give d2t + torch.arange(len(d2t))"
            )
        columns = np.full(vocab_size, -1)
        columns[list(ids)] = np.arange(len(ids))
        self.size = len(ids)
        self.target_ids = upload(ids, device, torch.int64)
        self.columns = upload(columns, device)
        strips = np.arange(0, -(-vocab_size // _CHUNK) * _CHUNK + 1, STRIP)
        order, starts = np.argsort(ids), np.searchsorted(np.sort(ids), strips)
        is_ascending = bool((order == np.arange(len(ids))).all())
        self.map = VocabularyMap(self.columns, upload(order, device), upload(starts, device), is_ascending)

    def check_width(self, name: str, rows: Tensor) -> None:
        if rows.shape[-1] != self.size:
            raise ValueError(
                f"{name} must have a column for each of draft_to_target's {self.size} ids, got {rows.shape[-1]}"
            )
