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
    workloads = ["penalties-logprobs", "extra-args", "thinking-budget", "verify"]
    sizes = ["--batches=2", "--tokens=4", "--rounds=1", "--workloads", *workloads]
    assert in_vllm.main(["--device=cpu", f"--out={tmp_path}", *sizes]) == 0
    *drawn, verified = map(json.loads, (tmp_path / "vllm.jsonl").read_text().splitlines())
    assert [line["workload"] for line in (*drawn, verified)] == workloads
    sides = [line[side] for line in drawn for side in ("stock", "ours", "free")]
    for side in (*sides, verified["stock"], verified["ours"]):
        assert min(side["host_us"], side["gpu_us"], *side["tokens_a_second"]) > 0
