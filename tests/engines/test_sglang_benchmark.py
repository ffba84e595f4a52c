"""The benchmark's dry run."""

import json

import torch

from tests.benchmarks import in_sglang, pairs
from tests.support import require_engine
from trt_sampler.integrations.plug_in import SGLANG

require_engine(SGLANG)


def test_a_dry_run_replays_one_place_for_both_models_and_times_both_verifiers(tmp_path):
    """Both roles are certain of the same token at each place, so every draft must stand."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.rand(64, 512, generator=generator).argsort(1)[:, : pairs.RANKS].int()
    rows = (torch.arange(pairs.RANKS).clamp(max=1) * -40.0).expand(64, -1).half(), ids
    torch.save(dict.fromkeys(pairs.MODELS, rows), tmp_path / "pairs.pt")
    options = ["--device=cpu", "--parts=verify", "--rounds=1", f"--pairs={tmp_path / 'pairs.pt'}", f"--out={tmp_path}"]
    assert in_sglang.main(options) == 0
    (result,) = map(json.loads, (tmp_path / "sglang.jsonl").read_text().splitlines())
    for side in (result["stock"], result["ours"]):
        assert min(side["host_us"], side["gpu_us"], *side["tokens_a_second"]) > 0
        assert side["tokens_a_step"] == 4
