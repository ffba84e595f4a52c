"""The map between a drafter's own vocabulary and the target's."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trt_sampler.common import checks
from trt_sampler.common.transfer import upload


class DraftVocabulary:
    """A drafter's own vocabulary: `target_ids[column]` and its inverse, `columns[target id]` or -1."""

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

    def check_width(self, name: str, rows: Tensor) -> None:
        if rows.shape[-1] != self.size:
            raise ValueError(
                f"{name} must have a column for each of draft_to_target's {self.size} ids, got {rows.shape[-1]}"
            )
