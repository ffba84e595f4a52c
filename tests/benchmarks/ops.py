"""Times the ops, `backend="flashinfer"` and a drafter's draws, each beside the call that it is held to.

Probabilities are fp32. Settings are per-row tensors: temperature 0.8, top-k 50 and top-p 0.95. Device time is that of a
CUDA graph's replay, and host time is that of an eager call. Prints a table and the targets, writes both to ops.md, and
exits with 1 if a call of ours failed.
"""

import inspect
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import torch

from tests.benchmarks import peers
from tests.benchmarks.options import make_parser, parse
from tests.benchmarks.rows import DTYPES, Rows
from tests.benchmarks.timing import Timer
from trt_sampler import Request, SamplingParams, StepInputs, TorchSampler
from trt_sampler import sampling_utils as ops
from trt_sampler.speculative import SpecWorkerBase

TEMPERATURE, TOP_K, TOP_P = 0.8, 50, 0.95
HOST_CALLS, HOST_ROUNDS, HOST_WARM_UP_ROUNDS = 8, 40, 3
MOST_STEPS = 1024  # more than a cell's timing commits to a request

# Each target's words, and its limit from the other call's time and the floors.
TARGETS = {
    "logits": ("the drawing ops on logits: 2.5x faster", lambda other, _: other / 2.5),
    "filter": ("`filter_logits`: 4x faster than vLLM's", lambda other, _: other / 4),
    "hint": ("`top_k_max` never slows: within 3% and 0.2 µs", lambda other, _: 1.03 * other + 0.2),
    "pipeline": ("`compute_probs_from_logits`: 5x faster", lambda other, _: other / 5),
    "guarded": ("on probabilities: plus 2.2 reads and 4 µs", lambda other, floors: other + 2.2 * floors["read"] + 4),
    "unguarded": ("`check_nan=False`: within 10% and 2 µs", lambda other, _: 1.1 * other + 2),
    "stage": ('the stages and `backend="flashinfer"`: within 1.25x and 10 µs', lambda other, _: 1.25 * other + 10),
    "probs": ("`return_probs`: plus 1.5 writes", lambda other, floors: other + 1.5 * floors["write"]),
    "narrow": ("a narrow drafter: at most twice a plain draw at its width", lambda other, _: 2 * other),
    "host": ("eager: at most 15 µs more host time", lambda other, _: other + 15),
}


@dataclass
class Case:
    """`make()` builds what the two calls need, and returns them: ours, and the one that it is held to."""

    name: str
    target: str
    make: Callable
    is_op: bool = True  # an op's host time has a target too
    in_graph: bool = True


@dataclass
class Cell:
    """`times` has "ours", "other", "ours host" and "other host", as far as they were measured."""

    case: Case
    batch: int
    floors: dict
    times: dict = field(default_factory=dict)
    errors: dict = field(default_factory=dict)

    def judged(self, target):
        """Our time and its limit, or None without one of them."""
        ours, other = (self.times.get(f"{side} host" if target == "host" else side) for side in ("ours", "other"))
        try:
            return None if ours is None or other is None else (ours, TARGETS[target][1](other, self.floors))
        except KeyError:  # a floor is missing
            return None


def op_cases(x, probs):
    fi, vllm = peers.library("flashinfer"), peers.library("vllm")
    t, p = (torch.full((len(x),), value, device=x.device) for value in (TEMPERATURE, TOP_P))
    k = torch.full((len(x),), TOP_K, dtype=torch.int32, device=x.device)
    # At offset 0 both sides get the same random numbers, and so their rejection loops take the same turns.
    rng = {"seed": torch.tensor([1], device=x.device), "offset": torch.tensor([0], device=x.device)}

    @cache
    def repeatably():
        has_switch = "is_deterministic" in inspect.signature(fi.top_p_renorm_probs).parameters
        return {"is_deterministic": True} if has_switch else {}

    def renorm(rows):
        return fi.top_p_renorm_probs(rows, p, **repeatably())

    def pipeline():
        return renorm(fi.softmax(fi.top_k_mask_logits(x, k), t))

    def draw(logits):
        return fi.top_k_top_p_sampling_from_logits(logits, k, p, **rng)

    def from_probs(name, *limit):
        return getattr(fi, name)(probs, *limit, **rng)

    def vllm_filter():
        return vllm.apply_top_k_top_p_triton(x.to(torch.float32, copy=True), k, p, has_topp_only_rows=False)

    def case(op, arguments, keywords, target, other, note=""):
        return Case(f"`{op.__name__}`{note}", target, lambda: (partial(op, *arguments, **keywords), other))

    yield case(ops.top_k_top_p_sampling_from_logits_op, (x, k, p), rng, "logits", lambda: draw(x))
    divisor = t[:, None].to(x.dtype)
    yield case(ops.sampling_batch_spec_dec_one_model, (x, t, k, p), rng, "logits", lambda: draw(x / divisor))
    for_rejection = ops.sampling_batch_spec_dec_one_model_for_rejection
    yield case(for_rejection, (x, t, k, p), rng, "stage", lambda: fi.sampling_from_probs(pipeline(), **rng))
    yield case(ops.filter_logits, (x, k, p), {}, "filter", vllm_filter)
    unhinted = partial(ops.filter_logits, x, k, p)
    yield case(ops.filter_logits, (x, k, p), {"top_k_max": TOP_K}, "hint", unhinted, " with `top_k_max`, and without")
    for name, *limit in (("sampling_from_probs",), ("top_k_sampling_from_probs", k), ("top_p_sampling_from_probs", p)):
        op, bare = getattr(ops, f"{name}_op"), partial(from_probs, name, *limit)
        yield case(op, (probs, *limit), rng, "guarded", bare)
        yield case(op, (probs, *limit), rng | {"check_nan": False}, "unguarded", bare, ", `check_nan=False`")
    yield case(ops.softmax_op, (x, t), {}, "stage", lambda: fi.softmax(x, t))
    yield case(ops.top_k_mask_logits_op, (x, k), {}, "stage", lambda: fi.top_k_mask_logits(x, k))
    yield case(ops.top_p_renorm_probs_op, (probs, p), {}, "stage", lambda: renorm(probs))
    yield case(ops.compute_probs_from_logits, (x, t, k, p), {}, "pipeline", pipeline)

    def through_cake():
        settings = {"top_k_max": TOP_K, "philox_seed": 1, "philox_offset": 0}
        return peers.library("cake").top_k_top_p_sampling_from_probs(fi.softmax(x, t), k, p, **settings)

    name = 'a step with `backend="flashinfer"`'
    yield Case(name, "stage", lambda: (routed_step(x), lambda: draw(x / divisor)), is_op=False)
    if peers.library("cake"):
        yield Case(f"{name}, through Cake", "stage", lambda: (routed_step(x), through_cake), False, in_graph=False)


def draft_cases(x, narrow):
    vocab, width = x.shape[1], narrow.shape[1]
    ids = torch.randperm(vocab, generator=torch.Generator().manual_seed(0))[:width]

    def beside_plain(logits, *arguments, **keywords):
        return lambda: (draft(logits, *arguments, **keywords), draft(logits, logits.shape[1]))

    yield Case("a draft with `return_probs`", "probs", beside_plain(x, vocab, return_probs=True), is_op=False)
    for order, target_ids in (("ascending", ids.sort().values), ("shuffled", ids)):
        name = f"a draft from {width:,} columns, {order}"
        yield Case(name, "narrow", beside_plain(narrow, vocab, target_ids), is_op=False)


def filled_sampler(logits, vocab, draft_to_target=None, **args):
    """A sampler with a request for each row, and their slots as a list and as a tensor."""
    args |= {"max_num_sequences": len(logits), "max_seq_len": MOST_STEPS, "device": logits.device.type, "seed": 0}
    sampler = TorchSampler(TorchSampler.Args(vocab_size=vocab, **args), draft_to_target=draft_to_target)
    requests = [Request([0], SamplingParams(temperature=TEMPERATURE, top_k=TOP_K, top_p=TOP_P)) for _ in logits]
    for request in requests:
        sampler.add_request(request)
    slots = [request.slots[0] for request in requests]
    return sampler, slots, torch.tensor(slots, dtype=torch.int32, device=logits.device)


def routed_step(logits):
    sampler, host_slots, slots = filled_sampler(logits, logits.shape[1], backend="flashinfer")
    inputs = StepInputs(logits=logits, slots=slots, host_slots=host_slots)
    return partial(sampler.step, inputs, sampler.make_outputs(len(logits), scores=False))


def draft(logits, vocab, draft_to_target=None, **keywords):
    sampler, _, slots = filled_sampler(logits, vocab, draft_to_target, max_draft_len=1)
    return partial(SpecWorkerBase(sampler).sample_draft_tokens, logits, slots, **keywords)


def host_microseconds(calls, device):
    """For each of `calls`, the time that it takes to return, with the device's queue never full.

    They take turns, so that a slow spell of the host meets all alike. Noise only ever adds, so the first decile counts.
    """
    on_gpu, times = device == "cuda", [[] for _ in calls]
    warm_up, rounds, repeats = (HOST_WARM_UP_ROUNDS, HOST_ROUNDS, HOST_CALLS) if on_gpu else (0, 1, 1)
    for _ in range(warm_up + rounds):
        for call, own in zip(calls, times, strict=True):
            if on_gpu:
                torch.cuda.synchronize()
            for _ in range(repeats):
                start = time.perf_counter()
                call()
                own.append((time.perf_counter() - start) * 1e6)
    return [sorted(own[warm_up * repeats :])[rounds * repeats // 10] for own in times]


def queued_microseconds(call, timer):
    """The device's time for a call that cannot be captured, queued behind other work so that the host is ahead."""
    call()
    return statistics.median(timer.rounds([call])[0] for _ in range(5))


def measure_floors(probs, timer):
    floors, errors = {}, {}
    with timer.guard(errors, "write", "the floors"):
        floors["write"] = timer.microseconds(torch.empty_like(probs).zero_)
    with timer.guard(errors, "read", "the floors"):
        reads = [probs.amax]
        if probs.is_cuda:
            from tests.benchmarks import floor  # needs Triton

            reads = [floor.read_once(probs, policy) for policy in floor.POLICIES]
        floors["read"] = min(map(timer.microseconds, reads))
    return floors


def measure(cell, timer, device):
    where, calls, working = f"{cell.case.name} at batch {cell.batch}", (), {}
    with timer.guard(cell.errors, "ours", where):
        calls = cell.case.make()
    for side, call in zip(("ours", "other"), calls, strict=False):
        with timer.guard(cell.errors, side, where):
            cell.times[side] = timer.microseconds(call) if cell.case.in_graph else queued_microseconds(call, timer)
            working[f"{side} host"] = call
    with timer.guard(cell.errors, "ours", where):
        cell.times.update(zip(working, host_microseconds(list(working.values()), device), strict=True))
    timer.trim()


def run(options, cells):
    """Appends to `cells`, so that what was measured outlives a failure."""
    deadline = time.monotonic() + options.budget
    wide, narrow = (Rows(options.logits, vocab, options.device) for vocab in (options.vocab, options.draft_width))
    timer = Timer(options.device)
    for batch in options.batches:
        x = wide.logits("real", batch, options.dtype)
        probs = (x.float() / TEMPERATURE).softmax(1)
        floors = measure_floors(probs, timer)
        for case in (*op_cases(x, probs), *draft_cases(x, narrow.logits("real", batch, options.dtype))):
            cells.append(Cell(case, batch, floors))
            if time.monotonic() < deadline:
                measure(cells[-1], timer, options.device)


def report(cells, title):
    def number(value):
        return "-" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.1f}"

    def pair(cell, suffix=""):
        return " / ".join(number(cell.times.get(side + suffix)) for side in ("ours", "other"))

    floors = {cell.batch: cell.floors for cell in cells}
    table = [["", *(f"batch {batch}" for batch in floors), "host"], ["---"] * (2 + len(floors))]
    for kind in ("read", "write"):
        table.append([f"one {kind} of fp32 rows", *(number(each.get(kind)) for each in floors.values()), ""])
    for name in dict.fromkeys(cell.case.name for cell in cells):
        row = [cell for cell in cells if cell.case.name == name]
        table.append([name, *map(pair, row), pair(row[0], " host")])
    lines = [title, "", *(f"| {' | '.join(row)} |" for row in table), ""]
    for target, (words, _) in TARGETS.items():
        held = [cell for cell in cells if (cell.case.is_op if target == "host" else cell.case.target == target)]
        found = [(cell, figures) for cell in held if (figures := cell.judged(target))]
        missed = [(cell, ours, limit) for cell, (ours, limit) in found if ours > limit]
        verdict = "MISSED" if missed else "met" if held and len(found) == len(held) else "NOT MEASURED"
        lines.append(f"- {verdict}: {words} ({len(found) - len(missed)} of {len(held)} cells)")
        lines += [f"  - {cell.case.name}, batch {cell.batch}: {ours:.1f} > {limit:.1f}" for cell, ours, limit in missed]
    failures = {(cell.case.name, side): error for cell in cells for side, error in cell.errors.items()}
    return "\n".join(lines + [f"- failed: {name}, {side}: {error}" for (name, side), error in failures.items()]) + "\n"


def main(argv):
    parser = make_parser(__doc__)
    parser.add_argument("--logits", type=Path, help="real rows, from `python -m tests.benchmarks.capture`")
    parser.add_argument("--batches", nargs="+", type=int, default=(1, 32, 256))
    parser.add_argument("--dtype", choices=DTYPES, default="bf16", help="of the logits")
    parser.add_argument("--vocab", type=int, default=128_256)
    parser.add_argument("--draft-width", type=int, default=32_000)
    options, cells = parse(parser, argv), []
    machine = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    setup = f"{machine}, FlashInfer {ops.flashinfer_version()}, {options.vocab:,} {options.dtype} logits a row"
    title = f"{setup}. Microseconds, ours / the other call; the host's are at batch {options.batches[0]}."
    try:
        run(options, cells)
    finally:
        text = report(cells, title)
        print(text)
        (options.out / "ops.md").write_text(text, encoding="utf-8")
    return int(any("ours" in cell.errors for cell in cells))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
