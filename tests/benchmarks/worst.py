"""How much one of the worst legal requests slows a batch of plain ones.

A step changes the history, and so may undo what makes it hard. Each call of the graph therefore has a copy of the
request to itself. `first` times the step after `add_request`, and `later` the few that follow.
"""

from statistics import median

import torch

from tests.benchmarks.comparison import Comparison
from tests.benchmarks.ours import require_running
from tests.benchmarks.targets import Target
from tests.benchmarks.workloads import PROMPT, TOP_K_50
from tests.benchmarks.worst_cases import WIDEST_BEAM, Case, Material, make_cases
from tests.support import add, make_sampler
from trt_sampler import SamplingParams, StepInputs

LIMIT, USUAL_LIMIT, MOST_UNUSUAL = 10, 4, 10
COPIES = 6
LATER_ROUNDS = 3
SLOW_MICROSECONDS = 2000  # one step is then precise enough
ROOM = 8192  # for the tokens that the plain requests gain over all cases


class Worst:
    def __init__(self, rows, timer, *, batch, history, check=False):
        self._rows, self._timer, self._material = rows, timer, Material(rows, history)
        limits = {"max_seq_len": history + ROOM, "max_beam_width": WIDEST_BEAM}
        self._copies = COPIES if rows.device.type == "cuda" else 1
        size = batch + (1 + COPIES) * WIDEST_BEAM
        self._sampler = make_sampler(rows.vocab, rows.device, max_num_sequences=size, **limits)
        self._reference = make_sampler(rows.vocab, max_num_sequences=1, **limits) if check else None
        self._plain = self._tensor([add(self._sampler, PROMPT, **TOP_K_50, seed=at).slots[0] for at in range(batch)])
        self.comparison = Comparison(
            f"One request with {history:,} tokens among {batch - 1} of top-k 50, as a multiple of the plain batch",
            ["request /history /row", "first", "later"],
            [
                Target(f"no request makes a plain batch more than {LIMIT}x slower", False),
                Target(f"at most {MOST_UNUSUAL} make it more than {USUAL_LIMIT}x slower", False),
            ],
        )

    def measure(self, only=()):
        """Yields after each case. `only` holds parts of the names of those that are wanted."""
        found, base = self.comparison, self._time(Case("plain", TOP_K_50))[-1]
        found.title += f" ({base:.1f} us)"
        for family, cases in make_cases(self._material).items():
            for case in cases:
                name, ratios = f"{family}: {case}", []
                if only and not any(part in name for part in only):
                    continue
                with self._timer.guard(found.errors, name, "worst"):
                    ratios = [time / base for time in self._time(case)]
                each, unusual = found.targets
                each.figures.append((name, max(ratios, default=None), LIMIT))
                count = sum(ratio > USUAL_LIMIT for _, ratio, _ in each.measured)
                unusual.figures = [("requests", count, MOST_UNUSUAL)]
                found.add([name, *([f"{ratio:.1f}" for ratio in ratios] or [found.errors[name], ""])])
                yield

    def _time(self, case):
        """The microseconds of the first step, and of later ones."""
        sampler, timer, requests = self._sampler, self._timer, []
        params, tokens = SamplingParams(**case.settings, seed=0), self._material.histories[case.history]
        logits, width = self._rows.logits("real", len(self._plain)), params.num_slots
        logits[:width] = self._rows.logits(case.row, width)
        slots = self._plain.repeat(self._copies, 1)
        outs = [sampler.make_outputs(len(logits), scores=params.wants_scores) for _ in slots]

        def step(copy):
            sampler.step(StepInputs(logits=logits, slots=slots[copy]), outs[copy])

        def enter(count):
            for _ in range(count):
                requests.append(case.request(params, tokens))
                sampler.add_request(requests[-1])
            slots[:count, :width] = self._tensor([request.slots for request in requests[-count:]])

        try:
            one, every = timer.graph(lambda: step(0)), timer.graph(lambda: [step(at) for at in range(len(slots))])
            timer.rounds([one, every])  # the graphs' slow first replays, on plain requests alone
            enter(1)
            times = timer.rounds([one])
            if self._reference is not None and not params.use_beam_search:
                self._check(case.request(params, tokens), logits[:1], int(outs[0].new_tokens[0]))
            if times[0] > SLOW_MICROSECONDS:
                times, outs = times + timer.rounds([one]), outs[:1]
            else:
                enter(len(slots))
                first, *later = timer.rounds([every] * (1 + LATER_ROUNDS))
                times = [first / len(slots), median(later) / len(slots)]
            for out in outs:
                require_running(out)
            return times
        finally:
            for request in requests:
                sampler.cancel(request)

    def _check(self, twin, logits, token):
        reference = self._reference
        reference.add_request(twin)
        try:
            state = reference.sample_async([twin], logits.cpu())
            reference.update_requests(state)
        finally:
            reference.cancel(twin)
        if token != (expected := int(state.new_tokens)):
            raise AssertionError(f"wrong token: {token}, not {expected}")

    def _tensor(self, slots):
        return torch.tensor(slots, dtype=torch.int32, device=self._rows.device)
