"""Runs the same requests on the reference and on a device, in step, and explains any difference.

Seeds are fixed and tokens must be equal. Only logprobs, and the size of a large kept set, may differ by
what fp32 rounding explains.
"""

import dataclasses
import math
import reprlib
import zlib

import torch

from tests.support import add, make_sampler
from trt_sampler import Request, SamplingParams, TorchSampler

# A launch splits each row over 8, 4, 2 or 1 blocks by the size of its batch. Each shape is the most requests
# in a launch and the number of other rows beside them.
ALL_SHAPES = ((1, 0), (8, 20), (8, 50), (1024, 280))
ONE_BATCH = ((1024, 0),)
SPLIT_VOCAB = 66_001  # a shorter row is never split over 8 blocks

_FIELDS = (
    "token_ids",
    "finish_reason",
    "logprobs",
    "ranks",
    "top_logprobs",
    "named_logprobs",
    "entropies",
    "kept_sets",
    "cumulative_logprob",
    "score",
)
_short = reprlib.Repr()
_short.maxlist = _short.maxtuple = _short.maxdict = 24
_short.maxother = _short.maxstring = 200


def summary(request):
    """All that a request shows its caller."""
    shown = {"finished": request.finished, "error": request.error, "parents": request.beam_parents}
    for index, output in enumerate(request.outputs):
        shown |= {f"outputs[{index}].{name}": getattr(output, name) for name in _FIELDS}
    return shown


def differences(expected, found):
    """One line for each field in which two summaries differ."""
    return [
        f"  {name}{where}\n    expected {_short.repr(left)}\n    found    {_short.repr(right)}"
        for name in expected | found
        for where, left, right in _differ(expected.get(name), found.get(name))[:1]
    ]


def _differ(expected, found, where=""):
    if expected == found and not isinstance(expected, dict | list):
        return []
    if isinstance(expected, float) and isinstance(found, float):
        both_nan = math.isnan(expected) and math.isnan(found)
        same = both_nan or math.isclose(expected, found, rel_tol=3e-5, abs_tol=2e-4)
    elif isinstance(expected, dict) and isinstance(found, dict) and list(expected) == list(found):
        return [pair for key in expected for pair in _differ(expected[key], found[key], f"{where}[{key}]")]
    elif isinstance(expected, list) and isinstance(found, list) and len(expected) == len(found):
        pairs = enumerate(zip(expected, found, strict=True))
        return [pair for at, (left, right) in pairs for pair in _differ(left, right, f"{where}[{at}]")]
    elif dataclasses.is_dataclass(expected) and dataclasses.is_dataclass(found):
        slack = 1 + expected.count // 5000 if expected.count > 2048 else 0
        if abs(expected.count - found.count) > slack:
            return [(f"{where}.count", expected.count, found.count)]
        return _differ(expected.ids, found.ids, f"{where}.ids")
    else:
        same = False
    return [] if same else [(where, expected, found)]


def settings_of(params):
    changed = (field.name for field in dataclasses.fields(params))
    values = {name: getattr(params, name) for name in changed}
    return ", ".join(
        f"{name}={_short.repr(value)}" for name, value in values.items() if value is not getattr(SamplingParams, name)
    )


def build_sampler(vocab, device, draft_to_target=None, **args):
    sampler = make_sampler(vocab, device, **args)
    return sampler if draft_to_target is None else TorchSampler(sampler.args, draft_to_target=draft_to_target)


def pool_model(pool):
    """Maps each prefix to one of these rows, which is cheap at any vocabulary."""
    return lambda prefixes: pool[[zlib.crc32(repr(prefix).encode()) % len(pool) for prefix in prefixes]]


class _Lane:
    """A sampler on the device that runs its copies of the requests in launches of one shape."""

    def __init__(self, vocab, device, shape, args):
        nodes = 1 + args.get("max_draft_len", 0)
        self.chunk, self._extra = max(shape[0] // nodes, 1), shape[1] // nodes
        slots = args["max_num_sequences"] + self._extra
        self.sampler = build_sampler(vocab, device, **args | {"max_num_sequences": slots})
        self.copies = {}
        self._ballast = None

    def __str__(self):
        return f"launches of up to {self.chunk} requests after {self._extra} other rows"

    def step(self, requests, sizes, logits, bitmask):
        """Returns `new_tokens`. `sizes` are the requests' rows."""
        tokens, row = [], 0
        for first in range(0, len(requests), self.chunk):
            copies = [self.copies[request] for request in requests[first : first + self.chunk]]
            rows = slice(row, row := row + sum(sizes[first : first + self.chunk]))
            state = self.sampler.sample_async(
                self._ballast_requests() + copies,
                self._after_ballast(logits[rows]),
                bitmask=None if bitmask is None else self._after_ballast(bitmask[rows]),
            )
            self.sampler.update_requests(state)
            tokens += state.new_tokens[self._extra :].tolist()
        return tokens

    def _ballast_requests(self):
        if not self._extra:
            return []
        if self._ballast is None or self._ballast.finished:
            self._ballast = add(self.sampler, temperature=0, n=self._extra)
        return [self._ballast]

    def _after_ballast(self, rows):
        return torch.cat([rows.new_ones(self._extra, rows.shape[1]), rows]) if self._extra else rows


class Twins:
    """`requests` are the reference's. Set drafts on them, and the device's copies get the same."""

    def __init__(self, vocab, device, shapes=ALL_SHAPES, **args):
        args = {"max_num_sequences": 64, **args}
        self.reference = build_sampler(vocab, "cpu", **args)
        self.lanes = [_Lane(vocab, device, shape, args) for shape in shapes]
        self.device = self.lanes[0].sampler.device
        self.requests = []
        self._steps = 0

    def add(self, params, prompt=(0,), **kwargs):
        """`params` is a `SamplingParams` or a dict of its fields."""
        if isinstance(params, dict):
            params = SamplingParams(**{"seed": 1000 + len(self.requests), **params})
        request = Request(prompt, params, **kwargs)
        self.reference.add_request(request)
        for lane in self.lanes:
            lane.copies[request] = Request(prompt, params, **kwargs)
            lane.sampler.add_request(lane.copies[request])
        self.requests.append(request)
        return request

    @property
    def running(self):
        return [request for request in self.requests if not request.finished]

    def step(self, logits, bitmask=None):
        """One step of all running requests, from tensors on the CPU."""
        requests = self.running
        sizes = [request.num_rows for request in requests]
        drafts = [(request.draft_ids, request.draft_parents) for request in requests]
        for request in requests:
            self._copy_drafts(request)
        state = self.reference.sample_async(requests, logits, bitmask=bitmask)
        self.reference.update_requests(state)
        expected = [self._summary(request, self.reference) for request in requests]

        on_device = logits.to(self.device), None if bitmask is None else bitmask.to(self.device)
        reports = []
        for lane in self.lanes:
            tokens = lane.step(requests, sizes, *on_device)
            wrong = {
                at: lines
                for at, request in enumerate(requests)
                if (lines := differences(expected[at], self._summary(lane.copies[request], lane.sampler)))
            }
            if wrong:
                reports.append(f"In {lane}, requests {list(wrong)} of {len(requests)} differ.")
            elif lines := differences({"new_tokens": state.new_tokens.tolist()}, {"new_tokens": tokens}):
                reports += [f"In {lane}:", *lines]
            for at in list(wrong)[: 1 if len(reports) > 8 else 3]:
                best = logits[sum(sizes[:at])].float().topk(min(4, logits.shape[1]))
                reports += [
                    f" request {at}, row {sum(sizes[:at])}: {settings_of(requests[at].params)}",
                    f"  prompt {_short.repr(requests[at].prompt_ids)}, drafts and parents {drafts[at]}",
                    f"  best logits {best.values.tolist()} at {best.indices.tolist()}",
                    *wrong[at][:4],
                ]
        if reports:
            raise AssertionError(
                "\n".join([f"step {self._steps}, logits {list(logits.shape)} {logits.dtype}", *reports])
            )
        self._steps += 1

    def run(self, model, steps, drafter=None, masks=None):
        """`drafter(request)` sets drafts before each step, and `masks(rows, step)` gives its bitmask."""
        for step in range(steps):
            if not self.running:
                return
            for request in self.running if drafter else ():
                drafter(request)
            logits = model([prefix for request in self.running for prefix in request.row_prefixes()])
            self.step(logits, masks and masks(len(logits), step))

    def _copy_drafts(self, request):
        probs = None if request.draft_probs is None else request.draft_probs.to(self.device)
        for lane in self.lanes:
            copy = lane.copies[request]
            copy.draft_ids, copy.draft_parents, copy.draft_probs = (
                request.draft_ids,
                request.draft_parents,
                probs,
            )

    @staticmethod
    def _summary(request, sampler):
        shown = summary(request) | {"accepted_drafts": request.accepted_drafts}
        if request.params.use_beam_search and not request.finished:
            shown["cache_indirection"] = sampler.get_cache_indirection(request).tolist()
        return shown


def assert_same_outputs(expected, found, note=""):
    """Compares the integer fields of two `StepOutputs`."""
    shown = [
        {
            name: getattr(out, name).tolist()
            for name in ("new_tokens", "status", "accepted_tokens", "accepted_nodes")
            if getattr(out, name) is not None
        }
        for out in (expected, found)
    ]
    lines = differences(*shown)
    assert not lines, "\n".join([note, *lines])


def slots_of(sampler, requests):
    slots = [slot for request in requests for slot in request.slots]
    return torch.tensor(slots, dtype=torch.int32, device=sampler.device)
