"""What each setting adds to a step in which every request has it.

Each call of the graph starts one row further on in the logits, so that the sequences grow as text does, and not by one
token again and again.
"""

from dataclasses import dataclass
from itertools import count

import torch

from tests.benchmarks.comparison import Comparison
from tests.benchmarks.ours import ROOM, require_running
from tests.benchmarks.targets import Target
from tests.benchmarks.timing import MOST_CALLS
from tests.benchmarks.workloads import PENALISED, PERIOD, PROMPT, TEMPERATURE, TOP_K_50
from tests.benchmarks.worst_cases import NEW_FILTERS, Material
from tests.support import make_sampler
from trt_sampler import Request, SamplingParams, StepInputs

STEPS = {"top-k": TOP_K_50, "temperature": TEMPERATURE}
LIMITS = {"a budget, detection or the watermark": 1.3, "DRY or a new filter": 2.5}
CHEAP, DEAR = LIMITS
BREAKERS = 512  # about as many tokens as hold a newline, a colon, a quote or a star


@dataclass(frozen=True)
class Setting:
    """limit:     a name in LIMITS, if the setting has a target.
    in_output: whether the history must be the output. As the prompt it is far quicker to hand over.
    """

    fields: dict
    limit: str | None = None
    in_output: bool = False


def make_settings(material, start_tag):
    thinking = {"thinking_start_ids": [start_tag], "thinking_end_ids": material.absent[1:2]}
    dry = {"dry_multiplier": 0.8}
    return {
        "thinking budget": Setting(thinking | {"thinking_token_budget": 4 * material.length}, CHEAP),
        "repetition": Setting({"repetition_detection": {"max_pattern_size": 100, "min_count": 8}}, CHEAP, True),
        "watermark": Setting({"watermark_key": 1}, CHEAP, True),
        "dry": Setting(dry, DEAR),
        "dry, breakers": Setting(dry | {"dry_breaker_ids": material.ranked[: BREAKERS * 8 : 8]}, DEAR),
        **{name: Setting(fields, DEAR) for name, fields in NEW_FILTERS.items()},
        "temperature last": Setting({"temperature_last": True, "min_p": 0.05}),
        "top-p of the row": Setting({"top_p": 0.95, "top_p_base": "row"}),
        "forced ids": Setting({"forced_token_ids": material.ranked[:1] * ROOM}),
        "penalties, window": Setting(PENALISED | {"penalty_last_n": 1024}),
        "n-gram, window": Setting({"no_repeat_ngram_size": 4, "no_repeat_ngram_window": 1024}),
    }


class Settings:
    """The targets hold at the largest batch."""

    def __init__(self, rows, timer, *, batches, history):
        self._timer, self._batches = timer, sorted(batches)
        material, most = Material(rows, history), max(batches)
        self._histories = rows.histories(history).copy()
        self._histories[:, 0] = start_tag = material.absent[0]  # the thinking block is open throughout
        self._settings = make_settings(material, start_tag)
        length = len(PROMPT) + history + ROOM * len(batches)
        self._sampler = make_sampler(rows.vocab, rows.device, max_num_sequences=most, max_seq_len=length)
        self._logits = rows.logits("real", most + MOST_CALLS)
        self._targets = {
            name: Target(f"{name}, <= {limit}x the same step without, at batch {most}", False)
            for name, limit in LIMITS.items()
        }
        self.comparison = Comparison(
            f"Microseconds with {history:,} tokens of history, and as a multiple of the step without the setting",
            ["setting", *(f"{step} b{batch}" for step in STEPS for batch in self._batches)],
            list(self._targets.values()),
        )

    def measure(self, only=()):
        """Yields after each setting. `only` holds parts of the names of those that are wanted."""
        found, bases = self.comparison, {step: self._time(fields, False) for step, fields in STEPS.items()}
        found.add(["none", *(f"{time:.1f}" for times in bases.values() for time in times)])
        for name, setting in self._settings.items():
            if only and not any(part in name for part in only):
                continue
            row = [name]
            for step, fields in STEPS.items():
                label, cells, ratio = f"{name} on {step}", ["failed"] * len(self._batches), None
                with self._timer.guard(found.errors, label, "settings"):
                    times = self._time(fields | setting.fields, setting.in_output)
                    cells = [f"{time:.1f} {time / base:.2f}x" for time, base in zip(times, bases[step], strict=True)]
                    ratio = times[-1] / bases[step][-1]
                row += cells
                if setting.limit:
                    self._targets[setting.limit].figures.append((label, ratio, LIMITS[setting.limit]))
            found.add(row)
            yield

    def _time(self, fields, in_output):
        """At each batch size, the largest first, while all sequences still have the same length."""
        sampler, params, requests = self._sampler, SamplingParams(**fields), []
        try:
            for entry in range(self._batches[-1]):
                tokens = self._histories[entry % PERIOD]
                requests.append(Request(PROMPT, params, output_ids=tokens) if in_output else Request(tokens, params))
                sampler.add_request(requests[-1])
            slots = torch.tensor([request.slots[0] for request in requests], dtype=torch.int32, device=sampler.device)
            return [self._time_batch(slots[:batch]) for batch in self._batches[::-1]][::-1]
        finally:
            for request in requests:
                sampler.cancel(request)

    def _time_batch(self, slots):
        out, calls = self._sampler.make_outputs(len(slots), scores=False), count()

        def step():
            first = next(calls) % MOST_CALLS
            self._sampler.step(StepInputs(logits=self._logits[first : first + len(slots)], slots=slots), out)

        time = self._timer.microseconds(step, calls=MOST_CALLS)
        require_running(out)
        return time
