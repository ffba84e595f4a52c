"""Dry runs of the speculation benchmark's parts. tests/engines/test_vllm_drafts.py runs its engine."""

import io
import json

import pytest
import torch

from tests.benchmarks import exactness, pairs, speculation, speculation_alone

VOCAB = 300


@pytest.fixture
def recording(tmp_path):
    """Both roles have the same logits, which leave a few percent of their mass past the recorded ranks."""
    logits = -1.3 * torch.arange(1, VOCAB + 1).log().repeat(4, 1)
    rows = torch.stack([row.roll(place) for place, row in enumerate(logits)]).log_softmax(1)
    torch.save(dict.fromkeys(pairs.MODELS, tuple(rows.topk(pairs.RANKS))), tmp_path / "pairs.pt")
    return tmp_path / "pairs.pt"


def test_a_replay_has_the_recorded_probabilities_and_wraps_around(recording):
    best, ids = torch.load(recording)["target"]
    rows = pairs.Replay(recording, "target", VOCAB, "cpu").at(torch.arange(4, 8))
    torch.testing.assert_close(rows.float().log_softmax(1).gather(1, ids), best, atol=0.05, rtol=0)


def test_the_fit_is_measured_against_fixed_scales_and_greedy_drafts(recording):
    replays = [pairs.Replay(recording, role, VOCAB, "cpu") for role in pairs.MODELS]
    sizes = {"drafts": 1, "entries": 32, "training": 96, "trials": 1, "scales": [1, 2]}
    found = speculation_alone.fit(replays, {"top_k": 8}, 0.5, **sizes)
    assert found["fitted"] == [found["fixed"][2]] == [2]
    assert found["greedy"] < found["fixed"][1] < 2


def test_a_dry_run_times_the_launches(recording, tmp_path):
    arguments = ["--device=cpu", f"--out={tmp_path}", f"--pairs={recording}", "--parts=launches", "--batches=1"]
    assert speculation.main(arguments) == 0
    lines = [json.loads(line) for line in (tmp_path / "speculation.jsonl").read_text().splitlines()]
    assert [line["request"] for line in lines] == [*speculation.SAMPLED, "greedy"]
    assert all(min(line["first draft"], line["verify"]) > 0 for line in lines)


@pytest.mark.parametrize(("rates", "is_missed"), [((112, 160), False), ((105, 200), True), ((120, 120), True)])
def test_a_gain_must_hold_on_average_and_in_every_cell(rates, is_missed):
    report = speculation.Report(io.StringIO(), "cpu")
    speculation.summarise([{"default": 100, "ours": rate} for rate in rates], 3, ["default"], report)
    assert report.has_failed == is_missed


def test_exactness_counts_the_whole_outputs_of_an_engine_that_drafts(tmp_path, monkeypatch):
    monkeypatch.setattr(exactness, "CASES", dict([next(iter(exactness.CASES.items()))]))
    arguments = ["--device=cpu", f"--out={tmp_path}", "--variants=drafts", "--draws=2000", "--shape", "1", "8", "5"]
    assert exactness.main(arguments) == 0
    record = json.loads((tmp_path / "exactness.json").read_text())["drafts"]
    assert (record["draws"], record["whole outputs"]) == (240, 80)
