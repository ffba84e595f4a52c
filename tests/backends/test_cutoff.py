"""Kept sets too wide for the list, in rows that make the first guess at their edge wrong or useless."""

import pytest
import torch

from tests.backends.twins import ONE_BATCH, Twins

VOCAB = 70_000
KEPT = {"return_kept_ids": True, "return_entropy": True, "logprobs": 0, "logprobs_mode": "processed"}
FILTERS = (
    {"top_k": 1900},
    {"top_k": 2049},
    {"top_k": VOCAB - 3},
    {"top_k": 40_000, "top_p": 0.71},
    {"top_p": 0.13, "temperature": 50.0},
    {"top_p": 0.97, "temperature": 3.0},
    {"top_p": 0.83, "temperature": 50.0, "min_p": 0.9, "top_p_base": "row"},
    {"top_k": 30_000, "typical_p": 0.57, "temperature": 20.0},
    {"top_k": 30_000, "xtc_probability": 1.0, "xtc_threshold": 1e-6, "temperature": 50.0},
    {"top_k": 50_000, "top_p": 0.77, "temperature": 9.0, "logit_bias": {3: -1.0}},
)
ROWS = {
    "normal": lambda noise: 4 * noise,
    "two levels": lambda noise: torch.where(noise > 0.3, 1.0, 0.75),
    "neighbouring floats": lambda noise: 1 + noise.round() * 2.0**-23,
    "a crowd near zero": lambda noise: torch.where(noise > 3, noise, noise * 1e-30),
    "denormal": lambda noise: noise * 1e-41,
    "every magnitude": lambda noise: -(noise * 9).exp2(),
    "mostly masked": lambda noise: noise.where(noise > 1, torch.finfo(torch.bfloat16).min),
    "far below the best": lambda noise: torch.where(noise > 3.5, 500 + noise, noise),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("kind", ROWS)
def test_wide_kept_sets(kernel_device, kind, dtype):
    noise = torch.randn(len(FILTERS), VOCAB, generator=torch.Generator().manual_seed(0))
    twins = Twins(VOCAB, kernel_device, ONE_BATCH)
    for filters in FILTERS:
        twins.add(filters | KEPT)
    twins.step(ROWS[kind](noise).to(dtype))
