"""`sample_logits`: the fused kernel for callers who have only logits and per-row settings."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Generator, Tensor

from trt_sampler import backends, sampling_utils
from trt_sampler.args import MAX_SORTED, Args
from trt_sampler.common import checks
from trt_sampler.common.constants import MAX_TEMPERATURE, MAX_VOCAB_SIZE
from trt_sampler.layout import Flag, Mode, ScoreColumn, StatusRow, top_k_or_off
from trt_sampler.state.draw import round_top_p
from trt_sampler.state.scores import MODE_FLAGS
from trt_sampler.step import Job, RowSettings, StepInputs, StepOutputs

_MODES = {name: int(Flag.LOGPROBS | flag) for name, flag in MODE_FLAGS.items()}
_kernels: dict[tuple[torch.device, int], backends.Kernels] = {}


class Sampled(NamedTuple):
    """What `sample_logits` returns, all on the logits' device. The last four are None without `logprobs`.

    tokens:       int32 [B], always a valid id: 0 for a row that failed.
    errors:       int32 [B], a `layout.RowError` where the row failed, else 0.
    logprobs:     fp32 [B], of the drawn token. NaN for a row that failed.
    ranks:        int32 [B], from 1, in the order (logit descending, id ascending). -1 for a row that failed.
    top_ids:      int32 [B, logprobs], best first; -1 past the row's last finite logit.
    top_logprobs: fp32 [B, logprobs].
    """

    tokens: Tensor
    errors: Tensor
    logprobs: Tensor | None = None
    ranks: Tensor | None = None
    top_ids: Tensor | None = None
    top_logprobs: Tensor | None = None


def sample_logits(
    logits: Tensor,
    *,
    temperature: float | Tensor | None = None,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = None,
    min_p: float | Tensor | None = None,
    logprobs: int | None = None,
    logprobs_mode: Literal["raw", "tempered", "processed"] = "raw",
    generator: Generator | None = None,
    seed: Tensor | None = None,
    offset: Tensor | None = None,
) -> Sampled:
    """Draws one token from each row, by `TorchSampler`'s rules and in one pass over the logits.

    logits:       [B, vocab] in bf16, fp16 or fp32, any strides, read only. -inf bans a token. A row with a
                  NaN, +inf or no finite logit fails alone: see `Sampled.errors`.
    temperature, top_k, top_p, min_p: each None (off), a number, or a [B] tensor on the logits' device. With
                  none of them, the draw is from softmax(logits); temperature 0 is greedy. Values in tensors
                  are not checked: a NaN is greedy, and one out of range acts as the nearest in range.
    logprobs:     how many of the best tokens to report. 0 gives the drawn token's logprob and rank alone.
    seed, offset: int64 tensors on the logits' device, both or neither, read only. They win over `generator`.
                  With shape [1], rows get different noise; add 1 to `offset` for the next call. With shape
                  [B], a row gets the token of a request with that seed and `offset` tokens before it.

    Never syncs. With `seed` and `offset` it can be captured in a CUDA graph and compiled.
    Raises ValueError on a wrong shape, dtype, device or number, and in a capture without `seed` and `offset`.
    """
    logits = sampling_utils.checked_rows("logits", logits)
    if logits.shape[1] > MAX_VOCAB_SIZE:
        raise ValueError(f"logits must have at most {MAX_VOCAB_SIZE} columns, got {logits.shape[1]}")
    flags = _MODES[checks.choice("logprobs_mode", logprobs_mode, _MODES)]
    num_top = 0 if logprobs is None else checks.integer("logprobs", logprobs, 0, MAX_SORTED)
    # The dispatcher takes longer than the kernel, so only a compiled call goes through it.
    tensors = (_operator if torch.compiler.is_compiling() else _sample)(
        logits,
        *_real("temperature", temperature, logits, off=1.0, most=MAX_TEMPERATURE),
        *_top_k(top_k, logits),
        *_real("top_p", top_p, logits, off=1.0, most=1.0),
        *_real("min_p", min_p, logits, off=0.0, most=1.0),
        *_randomness(logits, generator, seed, offset),
        0 if logprobs is None else flags,
        num_top,
    )
    out = _outputs(tensors, num_top)
    if logprobs is None:
        return Sampled(out.new_tokens, out.errors)
    return Sampled(out.new_tokens, out.errors, out.logprobs, out.ranks, out.top_ids, out.top_logprobs)


def run_rows(logits: Tensor, settings: RowSettings, num_top: int, tokens: Tensor | None = None) -> StepOutputs:
    """One stateless launch, unchecked. `tokens`, if given, are scored in place of draws."""
    out = _outputs(_allocate(logits, settings.flags, num_top), num_top)
    if len(logits):
        batch = StepInputs(logits=logits if logits.stride(1) == 1 else logits.contiguous(), slots=out.new_tokens)
        kernels_for(logits.device, logits.shape[1]).run(Job(Mode.STATELESS, batch, out, tokens, settings=settings))
    return out


def kernels_for(device: torch.device, vocab_size: int) -> backends.Kernels:
    """Kernels without slots, built at their first use."""
    kernels = _kernels.get((device, vocab_size))
    if kernels is None:
        device = backends.resolve_device(device)
        kernels = backends.make_kernels(
            Args(vocab_size=vocab_size, max_num_sequences=1, device=device),
            torch.empty(0, 0, dtype=torch.int32, device=device),
            torch.empty(0, 0, dtype=torch.int16, device=device),
        )
        # A workspace allocated during a capture belongs to that graph.
        if device.type == "cpu" or not torch.cuda.is_current_stream_capturing():
            _kernels[device, vocab_size] = kernels
    return kernels


def _sample(
    logits: Tensor,
    temperatures: Tensor | None,
    temperature: float,
    top_ks: Tensor | None,
    top_k: int,
    top_ps: Tensor | None,
    top_p: float,
    min_ps: Tensor | None,
    min_p: float,
    seed: Tensor,
    offset: Tensor,
    flags: int,
    num_top: int,
) -> list[Tensor]:
    """A schema has no unions, so each setting comes as a tensor or None, and a number."""
    settings = RowSettings(
        temperature=temperature if temperatures is None else temperatures.contiguous(),
        top_k=top_k if top_ks is None else top_ks.contiguous(),
        top_p=round_top_p(top_p) if top_ps is None else top_ps.contiguous(),
        min_p=min_p if min_ps is None else min_ps.contiguous(),
        seed=seed.contiguous(),
        offset=offset.contiguous(),
        flags=flags,
    )
    out = run_rows(logits, settings, num_top)
    return [tensor for tensor in (out.new_tokens, out.status, out.scores) if tensor is not None]


_operator = torch.library.custom_op("trt_sampler::sample_logits", _sample, mutates_args=())
_operator.register_fake(lambda logits, *settings: _allocate(logits, *settings[-2:]))


def _allocate(logits: Tensor, flags: int, num_top: int) -> list[Tensor]:
    size = logits.shape[0]
    tensors = [logits.new_empty(shape, dtype=torch.int32) for shape in ((size,), (len(StatusRow), size))]
    if flags:  # a failed row keeps the -1, which is NaN as a float
        tensors.append(logits.new_full((size, ScoreColumn.TOP + 2 * num_top), -1, dtype=torch.int32))
    return tensors


def _outputs(tensors: list[Tensor], num_top: int) -> StepOutputs:
    tokens, status, *scores = tensors
    return StepOutputs(new_tokens=tokens, status=status, scores=scores[0] if scores else None, num_top=num_top)


def _real(name: str, value: Any, logits: Tensor, *, off: float, most: float) -> tuple[Tensor | None, float]:
    if isinstance(value, Tensor):
        return checks.floats_per_row(name, value, logits), off
    return None, off if value is None else checks.real(name, value, 0, most)


def _top_k(value: Any, logits: Tensor) -> tuple[Tensor | None, int]:
    vocab_size = logits.shape[1]
    if isinstance(value, Tensor):
        checks.per_row("top_k", value, logits, checks.TOP_K_DTYPES)
        return value if value.dtype == torch.int32 else value.clamp(0, vocab_size).int(), 0
    top_k = 0 if value is None else checks.integer("top_k", value, -1, 2**63 - 1)
    return None, top_k_or_off(top_k, vocab_size)


def _randomness(
    logits: Tensor, generator: Generator | None, seed: Tensor | None, offset: Tensor | None
) -> tuple[Tensor, Tensor]:
    if isinstance(seed, Tensor) and seed.numel() != 1:
        dtypes = (torch.int64,)
        return checks.per_row("seed", seed, logits, dtypes), checks.per_row("offset", offset, logits, dtypes)
    return sampling_utils.seed_and_offset(logits.device, generator, seed, offset)
