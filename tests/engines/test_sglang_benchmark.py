"""The benchmark's dry run, which is also the test of the backend under `sglang.Engine`."""

import json

from tests.benchmarks import in_sglang
from tests.support import require_engine
from trt_sampler.integrations.plug_in import SGLANG

require_engine(SGLANG)


def test_a_dry_run_checks_who_draws_and_times_both_samplers(tmp_path, capfd):
    status = in_sglang.main(["--device=cpu", "--budget=400", f"--out={tmp_path}"])
    printed = capfd.readouterr()
    assert status == 0, printed.err
    assert "seeded tokens are those of trt_sampler's reference" in printed.out
    results = [json.loads(line) for line in (tmp_path / "sglang.jsonl").read_text().splitlines()]
    assert [(each["workload"], each["batch"]) for each in results] == [
        (workload, batch) for workload in in_sglang.WORKLOADS for batch in (1, 3)
    ]
    for side in (each[name] for each in results for name in ("stock", "ours")):
        assert min(side["host_us"], side["gpu_us"], *side["tokens_a_second"]) > 0


def test_the_budget_ends_a_run(tmp_path, capfd):
    assert in_sglang.main(["--device=cpu", "--budget=0.5", f"--out={tmp_path}"]) == 1
    assert "the budget of 0.5 s ended" in capfd.readouterr().err
