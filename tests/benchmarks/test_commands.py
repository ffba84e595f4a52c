"""The benchmarks' logic, on the CPU at tiny sizes. Nothing here depends on a time."""

import json
from itertools import islice

import pytest
import torch

from tests.benchmarks import __main__ as benchmark
from tests.benchmarks import comparison, decode, exactness, grid, host, peers, report, results, soak, worst
from tests.benchmarks.check import Checker
from tests.benchmarks.grid import Cell
from tests.benchmarks.head import Head
from tests.benchmarks.measure import Bench
from tests.benchmarks.ours import Subject, require_running
from tests.benchmarks.results import Result
from tests.benchmarks.rows import Inputs, Rows
from tests.benchmarks.targets import Target, load_targets, no_slower, speed_targets
from tests.benchmarks.timing import Timer
from tests.benchmarks.workloads import PERIOD, WORKLOADS
from tests.benchmarks.worst_cases import Case
from tests.cases import make_logits
from tests.statistics import SIGNIFICANCE
from tests.support import MODEL, add, make_sampler, step

VOCAB = 600
SETUP = {
    "command": "python -m tests.benchmarks",
    "hardware": "a GPU",
    "versions": {},
    "borrowed_peers": False,
    "stopped": "",
    "cells": 1,
    "seconds": 1,
    "absent": {},
}


@pytest.fixture(scope="module")
def logits_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("benchmarks") / "logits.pt"
    torch.save(make_logits("real", 5, 400, torch.bfloat16), path)
    return path


@pytest.fixture(scope="module")
def rows(logits_file):
    return Rows(logits_file, VOCAB, "cpu")


def dry_run(command, folder, arguments):
    return command.main([*arguments.split(), "--device", "cpu", "--out", str(folder)])


def uniform_results(ours):
    return {cell: Result(ours, floor=5.0, peers={"torch": 200.0, "vllm": 100.0}) for cell in grid.select(grid.GROUPS)}


def target_named(found, words):
    (target,) = [target for target in speed_targets(found) if words in target.title]
    return target


@pytest.mark.parametrize("vocab", [100, 400, 1000])
def test_resized_rows_keep_their_best_logit(logits_file, vocab):
    logits = Rows(logits_file, vocab, "cpu").logits("real", PERIOD)
    assert logits.shape == (PERIOD, vocab)
    assert set(logits.amax(1).tolist()) == set(torch.load(logits_file).amax(1).tolist())


@pytest.mark.parametrize("name", [name for name, workload in WORKLOADS.items() if workload.width < 512])
def test_workload_passes_its_check_and_its_peers_run(logits_file, name):
    cells = grid.select(["main"], workloads=[name], vocabs=[VOCAB], batches=[8], rows=["real", "one-tied"])
    found = dict(Bench(logits_file, "cpu").measure(cells))
    assert [result.errors for result in found.values()] == [{}, {}]
    assert all(result.ours for result in found.values())


@pytest.mark.parametrize(
    ("name", "batch", "spoilt", "message"),
    [
        ("top-k-50", 2, 1, "wrong tokens at 1"),
        ("verify", 2, 4, "wrong tokens at 1"),
        ("greedy", PERIOD + 4, PERIOD + 3, "wrong tokens of equal rows"),
        ("beams-4", 4, 0, "wrong chosen candidates"),
    ],
)
def test_check_catches_a_wrong_token(rows, mocker, name, batch, spoilt, message):
    workload = WORKLOADS[name]
    subject, inputs = Subject(workload, rows, batch), rows.inputs(workload, "real", batch, "bf16")
    checker, cell = Checker(workload, rows, None), Cell(name, VOCAB, batch)
    checker.check(cell, subject, inputs)
    other = Inputs(**{**vars(inputs), "logits": inputs.logits.clone()})
    other.logits[spoilt] = other.logits[spoilt].roll(1)
    mocker.patch.object(subject, "prepare", return_value=subject.prepare(other))
    with pytest.raises(AssertionError, match=message):
        checker.check(cell, subject, inputs)


def test_a_finished_slot_is_not_timed_and_reset_revives_it(rows):
    subject, logits = Subject(WORKLOADS["greedy"], rows, 2), rows.logits("real", 2)
    step, out = subject.prepare(Inputs(logits))
    logits[1, 0] = torch.nan
    step()
    logits[1, 0] = 0
    step()
    with pytest.raises(AssertionError, match="1 of 2 entries"):
        require_running(out)
    subject.reset()
    step()
    assert out.counts.tolist() == [1, 1]


def test_reset_forgets_what_penalties_have_counted(rows):
    workload = WORKLOADS["penalties"]
    subject = Subject(workload, rows, 2, history=50)
    step, _ = subject.prepare(rows.inputs(workload, "real", 2, "bf16"))
    step()
    assert len(subject.sampler.core.table.fetch(1)[0]) == 1
    subject.reset()
    assert subject.sampler.core.table.fetch(1)[0] == []


def test_the_head_writes_the_same_logits(rows):
    logits = rows.logits("real", PERIOD + 1)
    write = Head(VOCAB, "cpu").writing(logits)
    logits.zero_()
    write()
    assert torch.equal(logits, rows.logits("real", PERIOD + 1))


def test_worst_requests_and_settings_are_legal_and_keep_running(logits_file, tmp_path, mocker):
    mocker.patch.object(worst, "SLOW_MICROSECONDS", float("inf"))
    run = f"--logits {logits_file} --groups worst settings --vocabs {VOCAB} --batches 4 --histories 256"
    assert dry_run(benchmark, tmp_path, run) == 0
    targets = [target for each in comparison.load(tmp_path / "comparisons.json") for target in each.targets]
    assert [len(target.measured) == len(target.figures) > 0 for target in targets] == [True] * 4
    assert targets[1].figures[0][1] == sum(ratio > worst.USUAL_LIMIT for _, ratio, _ in targets[0].figures)
    assert "| ngrams: size 4 /constant |" in (tmp_path / "results.md").read_text()


def test_a_worst_request_that_finishes_costs_only_its_own_figure(rows, mocker):
    cases = [Case("ends", {"max_tokens": 1}), Case("runs", {})]
    mocker.patch.object(worst, "make_cases", return_value={"some": cases})
    run = worst.Worst(rows, Timer("cpu"), batch=2, history=256, check=True)
    list(run.measure())
    assert run.comparison.errors == {"some: ends": "AssertionError: 1 of 2 entries finished or emitted nothing"}
    assert [label for label, _, _ in run.comparison.targets[0].measured] == ["some: runs"]


def test_a_failing_peer_costs_only_its_own_figure(logits_file, mocker):
    mocker.patch.object(peers, "routes", return_value={"vllm": lambda: 1 / 0, "torch": lambda: torch.ones(9)})
    ((_, result),) = Bench(logits_file, "cpu").measure([Cell("greedy", VOCAB, 1)])
    assert result.errors == {"vllm": "ZeroDivisionError: division by zero"}
    assert result.fastest_peer == "torch"


def test_filters_choose_cells():
    chosen = grid.select(["main"], workloads=["beams-64"], vocabs=[9], batches=[1, 8, 128], rows=["flat", "hot"])
    assert chosen == [Cell("beams-64", 9, 64, "flat"), Cell("beams-64", 9, 128, "flat")]
    assert set(grid.select()) < set(grid.select(full=True))


def test_every_target_is_measured_by_the_default_cells():
    found = uniform_results(ours=6.0)
    assert {target.verdict for target in speed_targets(found)} == {"met"}
    by_default = speed_targets({cell: found[cell] for cell in grid.select()})
    assert [target.title for target in by_default if target.verdict != "met"] == ["speed-up >= 1 in every cell, eager"]


@pytest.mark.parametrize(
    ("words", "cell", "ours", "missed"),
    [
        (">= 3 at batch 1", Cell("top-k-50", 128_256, 32), 33.0, []),
        (">= 3 at batch 1", Cell("top-k-50", 128_256, 256), 33.0, ["top-k-50 128k b256"]),
        ("real rows", Cell("greedy", 128_256, 8), 100.9, []),
        ("real rows", Cell("greedy", 128_256, 8), 101.1, ["greedy 128k b8"]),
        ("real rows", Cell("greedy", 128_256, 32), 100.9, ["greedy 128k b32"]),
        ("real rows", Cell("greedy", 32_000, 32), 500.0, []),
        ("hard rows", Cell("top-p", 128_256, 1, "flat"), 101.0, ["top-p 128k b1 flat"]),
        ("a fifth more", Cell("min-p", 248_320, 256), 7.1, []),
        ("a fifth more", Cell("min-p", 248_320, 1024), 7.1, ["min-p 248k b1024"]),
        ("geometric mean", Cell("top-p", 128_256, 32), 1.2e9, []),
        ("geometric mean", Cell("top-p", 128_256, 32), 1.3e9, ["mean"]),  # 6 * (100 / 6 / 7.5) ** 24 = 1.26e9
        ("us behind", Cell("min-p", 128_256, 1), 100.4, []),
        ("us behind", Cell("min-p", 128_256, 1), 100.6, ["min-p 128k b1"]),
        ("1.3x their time", Cell("penalties", 128_256, 1, history=128_000), 7.7, []),
        ("1.3x their time", Cell("penalties", 128_256, 1, history=128_000), 7.9, ["penalties 128k b1 h128000"]),
        ("1.6x the step", Cell("penalties-top-k", 128_256, 1), 9.7, []),
        ("1.6x the step", Cell("penalties-top-k", 128_256, 32), 9.7, ["penalties-top-k 128k b32"]),
        ("behind a head", Cell("penalties", 128_256, 32, mode="head"), 12.1, ["penalties 128k b32 head"]),
        ("top-p alone", Cell("penalties-top-p", 128_256, 1, history=32_000), 67, ["penalties-top-p 128k b1 h32000"]),
        ("top-p alone", Cell("penalties-top-p", 128_256, 1), 66, []),
        ("top-p alone", Cell("penalties-top-p", 128_256, 256), 13, ["penalties-top-p 128k b256"]),
        ("a grammar", Cell("grammar", 128_256, 32), 6.1, ["grammar 128k b32"]),
        ("or DRY", Cell("dry", 128_256, 1, history=128_000), 9.1, ["dry 128k b1 h128000"]),
        ("RL row", Cell("rl", 128_256, 1024), 7.6, ["rl 128k b1024"]),
        ("one hard row", Cell("top-p", 128_256, 32, "one-flat"), 12.5, ["top-p 128k b32 one-flat"]),
        ("4x torch", Cell("beams-4", 128_256, 8), 49.0, []),
        ("4x torch", Cell("beams-4", 128_256, 8), 51.0, ["beams-4 128k b8"]),
    ],
)
def test_target_arithmetic(words, cell, ours, missed):
    found = uniform_results(ours=6.0)
    found[cell].ours = ours
    assert [label for label, _, _ in target_named(found, words).missed] == missed


@pytest.mark.parametrize(
    ("before", "now", "missed"), [(5.0, 5.29, 0), (5.0, 5.31, 1), (100.0, 102.9, 0), (100.0, 103.1, 1)]
)
def test_a_cell_may_be_slower_than_before_by_noise_only(before, now, missed):
    cell = Cell("greedy", VOCAB, 1)
    assert len(no_slower({cell: Result(now)}, {cell: Result(before)}).missed) == missed


@pytest.mark.parametrize("name", [name for name, each in WORKLOADS.items() if each.penalised and each.has_peers])
def test_vllms_route_applies_the_penalties_that_ours_does(name, mocker):
    library, logits = mocker.patch.object(peers, "library"), mocker.MagicMock(shape=(1, VOCAB), device="cpu")
    mocker.patch.object(peers, "_tokenspeed_routes", return_value={})
    batch = peers.Batch(WORKLOADS[name], logits, torch.zeros(1, 5, dtype=torch.int32).numpy(), None)
    peers._drawing_routes(batch)["vllm"]()
    library().apply_penalties.assert_called_once()


def test_a_partly_measured_target_says_so():
    target = Target("fast", True, [("a", 2.0, 1), ("b", None, 1)])
    assert target.line() == "met in the 1 of 2 measured: fast [a 2]"


def test_summary_stays_short_when_everything_misses():
    found = uniform_results(ours=12345.0)
    text = report.summary(SETUP, found, speed_targets(found))
    assert len(text) < report.SUMMARY_CHARACTERS
    assert "MISSED in 4 of 4: top-k 50 with top-p" in text


def test_report_is_the_same_from_the_saved_results(logits_file, tmp_path):
    run = f"--logits {logits_file} --workloads top-k-50 beams-4 --vocabs {VOCAB} --batches 4 --modes graph head"
    assert dry_run(benchmark, tmp_path, run) == 0
    assert dry_run(benchmark, tmp_path / "again", f"--report {tmp_path / 'results.json'}") == 0
    text = (tmp_path / "results.md").read_text()
    assert "| top-k 50, top-p | **" in text
    assert text == (tmp_path / "again/results.md").read_text()


def test_a_spent_budget_keeps_what_was_measured(logits_file, tmp_path):
    dry_run(benchmark, tmp_path, f"--logits {logits_file} --vocabs {VOCAB} --batches 1 --budget 0 --only-ours")
    setup, found = results.load(tmp_path / "results.json")
    assert list(found) == [Cell("top-k-50", VOCAB, 1)]
    assert setup["stopped"].startswith("out of time")


def test_host_measures_every_mix(tmp_path):
    assert dry_run(host, tmp_path, f"--vocab {VOCAB} --batches 2 --steps 2 --profile") == 0
    steps, changing = load_targets(tmp_path / "host.json")[:2]
    assert len(changing.measured) == 4
    assert [(label, limit) for label, _, limit in steps.figures] == [(f"{mix} b2", 60.8) for mix in host.MIXES]


def test_decode_loop_runs_with_each_sampler(tmp_path):
    assert dry_run(decode, tmp_path, f"--vocab {VOCAB} --width 64 --layers 1 --batches 2") == 0
    last = (tmp_path / "decode.md").read_text().splitlines()[-1]
    assert [bool(rate.strip()) for rate in last.split("|")[3:6]] == [True] * 3


def test_soak_replays_requests(tmp_path):
    assert dry_run(soak, tmp_path, "--steps 300 --vocab 100 --replay-every 2 --history 300") == 0
    record = json.loads((tmp_path / "soak.json").read_text())
    assert record["failed on a bad row"] > 0
    assert record["tokens replayed"] > 100
    assert record["long histories"] > 0


def test_soak_catches_a_wrong_token():
    run = soak.Soak("cpu", vocab=100, batch=4, replay_every=1, seed=0, history=50)
    run._pool = run._pool.roll(1, 1)
    for _ in range(50):
        run.step()
    assert run.wrong


@pytest.mark.parametrize(
    ("row", "is_excused"),
    [([-1 + 1e-6, 2, -5, 0], True), ([-0.9, 2, -5, 0], False), ([-1 - 1e-6, -5, 2, 0], False)],
    ids=["a tie of other sums", "a better score", "another token of the same logprob"],
)
@pytest.mark.parametrize("max_tokens", [1, 2], ids=["ended", "running"])
def test_soak_excuses_only_beams_that_rounding_parts(row, is_excused, max_tokens):
    sampler = make_sampler(4)
    pair = [add(sampler, use_beam_search=True, logit_bias={0: 3.0}, max_tokens=max_tokens) for _ in range(2)]
    step(sampler, pair, [[-1 - 1e-6, 2, -5, 0], row])
    assert pair[0].outputs[0].token_ids != pair[1].outputs[0].token_ids
    assert soak.part_by_rounding(*pair) is is_excused


@pytest.mark.parametrize(("sizes", "grown"), [([0, 50, 50], {}), ([0, 10, 20], {"host": 10_000_000})])
def test_soak_counts_growth_after_warming_up(sizes, grown):
    assert soak.growth([{"host": size * 10**6, "device": 0} for size in sizes]) == grown


def test_exactness_passes_on_the_reference(tmp_path):
    assert dry_run(exactness, tmp_path, "--draws 1000 --rare 1e-3 --shape 8 8 16 --variants plain xtc watermark") == 0


@pytest.mark.parametrize("variant", ["top-n-sigma", "typical", "epsilon", "eta"])
def test_exactness_expects_the_tokens_that_a_filter_keeps(variant):
    row = exactness.Row(1e-7, variant)
    sampler = make_sampler(len(row.probs))
    request = add(sampler, temperature=exactness.TEMPERATURE, return_kept_ids=True, **row.settings)
    step(sampler, [request], row.logits)
    assert sorted(request.outputs[0].kept_sets[0].ids) == row.probs.nonzero().flatten().tolist()
    assert 1 < row.probs.count_nonzero() < row.logits.isfinite().sum()


def test_exactness_marks_the_draws_once_they_have_a_context():
    plain, marked = (next(exactness.rounds(exactness.Row(1e-7, v), "cpu", 8, 3, 3)) for v in ("plain", "watermark"))
    assert [torch.equal(*pair) for pair in zip(plain.split(4), marked.split(4), strict=True)] == [True, False]


def test_each_round_of_exactness_takes_the_next_seeds():
    row = exactness.Row(1e-7)
    two = [tokens.clone() for tokens in islice(exactness.rounds(row, "cpu", 3, 2, 3), 2)]
    assert torch.equal(torch.cat(two, 1), next(exactness.rounds(row, "cpu", 3, 4, 3)))


@pytest.mark.parametrize("axis", range(len(exactness.AXES)))
def test_exactness_catches_correlated_neighbours(axis):
    row = exactness.Row(1e-3)
    rng = torch.Generator().manual_seed(0)
    tokens = torch.multinomial(row.probs, 40**3, replacement=True, generator=rng).view(40, 40, 40)
    tokens.select(axis, 1).copy_(tokens.select(axis, 0))
    tally = exactness.Tally(row, "cpu")
    tally.add(tokens)
    failed = [name for name, chance in tally.p_values().items() if chance <= SIGNIFICANCE]
    assert failed == [f"neighbouring {exactness.AXES[axis]}, from even"]


def test_exactness_catches_rare_tokens_that_are_a_tenth_too_rare():
    row = exactness.Row(1e-7)
    tally = exactness.Tally(row, "cpu")
    tally.add(torch.multinomial(row.probs, 20**3, True, generator=torch.Generator().manual_seed(0)).view(20, 20, 20))
    tally.tokens = (row.probs * 1e9).round().long()
    assert tally.p_values()["rare tokens alone, together"] > 0.9
    tally.tokens[row.rare["alone"]] = 90
    assert tally.p_values()["rare tokens alone, together"] < SIGNIFICANCE


@pytest.mark.model
def test_capture_saves_rows_of_a_model(tmp_path):
    pytest.importorskip("transformers")
    from tests.benchmarks import capture

    capture.main([str(tmp_path / "logits.pt"), "--model", MODEL, "--tokens", "2"])
    logits = torch.load(tmp_path / "logits.pt")
    assert (len(logits), logits.dtype) == (2 * len(capture.PROMPTS), torch.bfloat16)
    assert logits.isfinite().all()
