"""The benchmark's dry run."""

import json

import pytest
import torch

from tests.benchmarks import in_vllm
from tests.support import require_engine
from trt_sampler.integrations.plug_in import VLLM

require_engine(VLLM)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a dry run is for a machine without a GPU")
def test_a_dry_run_times_each_sampler(tmp_path):
    workloads = ["penalties-logprobs", "extra-args"]
    sizes = ["--batches=2", "--tokens=4", "--rounds=1", "--workloads", *workloads]
    assert in_vllm.main(["--device=cpu", f"--out={tmp_path}", *sizes]) == 0
    lines = list(map(json.loads, (tmp_path / "vllm.jsonl").read_text().splitlines()))
    assert [line["workload"] for line in lines] == ["prompt-logprobs"] * 3 + workloads
    assert min(line[side]["gpu_us"] for line in lines for side in ("stock", "ours")) > 0
    for side in (line[name] for line in lines[3:] for name in ("stock", "ours", "free")):
        assert min(side["host_us"], *side["tokens_a_second"]) > 0
