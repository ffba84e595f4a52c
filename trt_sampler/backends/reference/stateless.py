"""Rows whose settings come with the call."""

from typing import Any

from torch import Tensor

from trt_sampler.backends.reference.adjust import BadRow, require_finite
from trt_sampler.backends.reference.draw import Filters, keep, race
from trt_sampler.backends.reference.noise import Noise
from trt_sampler.backends.reference.scores import write_scores
from trt_sampler.common.constants import MAX_TEMPERATURE
from trt_sampler.layout import FinishReason, RowError, StatusRow, fp32
from trt_sampler.step import RowSettings, StepOutputs


def draw_row(raw: Tensor, row: int, settings: RowSettings, token: int | None, out: StepOutputs) -> None:
    """`token`, if given, is scored in place of a draw."""
    assert out.status is not None
    filters = Filters(
        min(fp32(_of(settings.temperature, row)), MAX_TEMPERATURE),
        _of(settings.top_k, row),
        fp32(_of(settings.top_p, row)),
        fp32(_of(settings.min_p, row)),
    )
    try:
        require_finite(raw, RowError.RAW_NOT_FINITE)
        kept = keep(raw, filters)
    except BadRow as bad:
        out.status[StatusRow.FINISH, row], out.status[StatusRow.ERROR, row] = FinishReason.ERROR, bad.error
        return
    if token is None:
        token = race(kept.ids, kept.logprobs, _noise(settings, row))
    out.new_tokens[row], out.status[StatusRow.COUNT, row] = token, 1
    if out.scores is not None and settings.flags:
        write_scores(out, row, settings.flags, filters, raw, lambda: (raw, kept), token, out.num_top, [])


def _noise(settings: RowSettings, row: int) -> Noise:
    if settings.seed is None or settings.offset is None:
        return Noise(0, 0, row)
    shared = len(settings.seed) == 1
    seed, offset = (int(values[0 if shared else row]) % 2**64 for values in (settings.seed, settings.offset))
    return Noise(seed, offset % 2**32, row if shared else 0, depth=offset >> 32)


def _of(setting: Tensor | float, row: int) -> Any:
    return setting[row].item() if isinstance(setting, Tensor) else setting
