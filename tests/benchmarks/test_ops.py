"""Dry runs of the ops' benchmark."""

from types import SimpleNamespace

import pytest

from tests.benchmarks import ops as benchmark
from trt_sampler.sampling_utils import require_flashinfer

USED = ("sampling_from_probs", "top_k_sampling_from_probs", "top_p_sampling_from_probs", "softmax", "top_k_mask_logits")


@pytest.fixture
def dry_run(mocker, tmp_path):
    """FlashInfer's functions run no kernel here, but refuse a call that does not fit their real signatures."""
    sampling = require_flashinfer().sampling
    names = (*USED, "top_p_renorm_probs", "top_k_top_p_sampling_from_logits")
    flashinfer = SimpleNamespace(**{name: mocker.create_autospec(getattr(sampling, name)) for name in names})
    mocker.patch.object(benchmark.peers, "library", {"flashinfer": flashinfer, "cake": mocker.Mock()}.get)

    def run():
        status = benchmark.main(f"--device cpu --vocab 300 --draft-width 70 --batches 1 3 --out {tmp_path}".split())
        return status, (tmp_path / "ops.md").read_text(encoding="utf-8").splitlines()

    return run


def test_every_target_is_judged_but_that_of_an_absent_peer(dry_run):
    status, lines = dry_run()
    assert status == 0
    assert [line.split(",")[0] for line in lines if line.startswith("- failed")] == ["- failed: `filter_logits`"]
    assert "- NOT MEASURED: `filter_logits`: 4x faster than vLLM's (0 of 2 cells)" in lines
    assert [line.split("`")[1] for line in lines if "/ -" in line or "- /" in line] == ["filter_logits"]


def test_a_failing_op_costs_only_its_own_cells(dry_run, mocker):
    mocker.patch.object(benchmark.ops, "softmax_op", autospec=True, side_effect=RuntimeError("broken"))
    status, lines = dry_run()
    assert status == 1
    assert "- failed: `softmax_op`, ours: RuntimeError: broken" in lines
    assert [line.split("`")[1] for line in lines if "| - /" in line] == ["softmax_op"]


@pytest.mark.parametrize(("ours", "verdict"), [(36, "- met: on prob"), (36.1, "- MISSED: on prob")])
def test_a_limit_counts_the_floor(ours, verdict):
    cell = benchmark.Cell(benchmark.Case("op", "guarded", None), 1, {"read": 10}, {"ours": ours, "other": 10})
    assert verdict in benchmark.report([cell], "")
