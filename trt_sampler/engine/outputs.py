"""New tensors for each of an engine's steps, at less than the cost of allocating them one by one."""

import math

import torch

from trt_sampler.step.engine_tensors import EngineOutputs

Shapes = dict[str, tuple[tuple[int, ...], torch.dtype]]
"""For each wanted field of `EngineOutputs`."""

_MOST_STEPS, _MOST_BYTES = 64, 1 << 20  # of one allocation
_ALIGNMENT = 16  # Triton compiles an engine's kernel again for a pointer that is less aligned


def output_shapes(
    size: int, nodes: int | None, rows: int, num_logprobs: int | None, max_kept_ids: int | None, vocab_size: int
) -> Shapes:
    """Without `nodes` the tokens are a vector."""
    shapes: Shapes = {"tokens": ((size,) if nodes is None else (size, nodes), torch.int64)}
    shapes["counts"] = shapes["rejected"] = shapes["errors"] = (size,), torch.int32
    if num_logprobs is not None:
        shapes["logprob_ids"] = (rows, 1 + num_logprobs), torch.int64
        shapes["logprobs"] = (rows, 1 + num_logprobs), torch.float32
        shapes["ranks"] = (rows,), torch.int64
    if max_kept_ids is not None:
        places = size * (nodes or 1)
        shapes["kept_counts"] = (places,), torch.int32
        shapes["kept_ids"] = (places, max_kept_ids), torch.int32
        shapes["kept_masks"] = (places, (vocab_size + 7) // 8), torch.uint8
    return shapes


def allocate(shapes: Shapes, device: torch.device, steps: int = 1) -> list[EngineOutputs]:
    """Outputs for this many steps, or for fewer if they are large. No two overlap."""
    if steps > 1:
        most = max(math.prod(shape) * dtype.itemsize for shape, dtype in shapes.values())
        steps = min(steps, _MOST_STEPS, _MOST_BYTES // max(most, 1))
    if steps <= 1:
        fields = {name: torch.empty(shape, dtype=dtype, device=device) for name, (shape, dtype) in shapes.items()}
        return [EngineOutputs(**fields)]
    with torch.inference_mode(False):  # a later step may be outside it
        parts = [_in_series(shape, dtype, device, steps) for shape, dtype in shapes.values()]
    return [EngineOutputs(**dict(zip(shapes, tensors, strict=True))) for tensors in zip(*parts, strict=True)]


def _in_series(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, steps: int) -> list[torch.Tensor]:
    size = math.prod(shape)
    strides = (size + -size % _ALIGNMENT, *shape[1:], 1)
    return list(torch.empty_strided((steps, *shape), strides, dtype=dtype, device=device).unbind())
