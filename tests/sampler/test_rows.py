"""`logits_rows`: rows in the engine's own order, shared between samples or left unread."""

import math
import random
from functools import partial

import numpy as np
import pytest
import torch

from tests.backends.twins import differences, summary
from tests.cases import make_bitmask
from tests.integrations import sharding
from tests.sampler.helpers import resume, step_inputs, tokens_of
from tests.support import add, make_sampler, step, toy_model

VOCAB = 40
MODEL = toy_model(VOCAB)
KINDS = {
    "samples": {"temperature": 1.0, "n": 3, "logprobs": 2},
    "greedy": {},
    "beams": {"use_beam_search": True, "n": 2, "beam_width_array": [2, 3]},
    "drafts": {"top_k": 2},
    "processor": {"temperature": 1.0, "n": 2, "processors": [lambda ids, row: row.roll(ids[-1] + 1)]},
}


def run(device, kinds, arrange):
    """Three steps. `arrange` turns the rows' prefixes into those of the logits, and `logits_rows`."""
    sampler = make_sampler(VOCAB, device, max_beam_width=3, max_draft_len=2)
    requests = [resume(sampler, [7], seed=1, **KINDS[kind]) for kind in kinds]
    for _ in range(3):
        if "drafts" in kinds:
            drafted = requests[kinds.index("drafts")]
            drafted.draft_ids = [int(MODEL(drafted.row_prefixes()).argmax()), 5]
        prefixes, rows = arrange([tuple(prefix) for request in requests for prefix in request.row_prefixes()])
        logits = MODEL(prefixes)
        logits[[not prefix for prefix in prefixes]] = math.nan
        bitmask = torch.cat([make_bitmask(1, VOCAB, sum(prefix)) | 0x77777777 for prefix in prefixes])
        step(sampler, requests, logits, bitmask=bitmask, logits_rows=rows)
    return list(map(summary, requests))


def shared_and_shuffled(prefixes):
    distinct = [*dict.fromkeys(prefixes), ()]
    random.Random(0).shuffle(distinct)
    return distinct, [distinct.index(prefix) for prefix in prefixes]


def behind_unread_rows(prefixes):
    return [(), (), *prefixes], torch.arange(len(prefixes)) + 2


@pytest.mark.parametrize("arrange", [shared_and_shuffled, behind_unread_rows])
@pytest.mark.parametrize(
    "kinds",
    [["samples", "greedy"], ["greedy", "beams", "samples"], ["samples", "drafts"], ["processor", "greedy"], [*KINDS]],
    ids="+".join,
)
def test_any_arrangement_gives_what_rows_in_order_give(device, kinds, arrange):
    expected = run(device, kinds, lambda prefixes: (prefixes, None))
    assert not any(map(differences, expected, run(device, kinds, arrange)))


def test_samples_that_share_a_row_draw_on_their_own(device, backend):
    sampler = make_sampler(VOCAB, device, backend=backend)
    request = add(sampler, top_k=5, n=64)
    logits = torch.stack([torch.full((VOCAB,), math.nan), torch.arange(VOCAB) / 100])
    step(sampler, [request], logits, logits_rows=np.ones(64, np.int64))
    assert {output.token_ids[0] for output in request.outputs} == set(range(35, 40))


@pytest.mark.parametrize("kind", KINDS)
def test_a_request_with_rows_of_minus_one_sits_the_step_out(device, kind):
    sampler = make_sampler(VOCAB, device, max_beam_width=3)
    chunked, twin = (resume(sampler, [7], seed=1, **KINDS[kind]) for _ in range(2))
    other, count = add(sampler), chunked.num_rows
    state = step(sampler, [chunked, other], MODEL([[0]]), logits_rows=[-1] * count + [0])
    assert (state.slots, state.new_tokens.tolist()) == (list(other.slots), tokens_of(other))
    step(sampler, [chunked], torch.zeros(0, VOCAB), logits_rows=[-1] * count)
    step(sampler, [chunked, twin], MODEL([[7]]), logits_rows=[0] * 2 * count)
    assert differences(summary(twin), summary(chunked)) == []
    assert chunked.outputs[0].num_tokens == 1


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([0], "an entry for each of the requests' 2 rows, got 1"),
        ([-1], "an entry for each of the requests' 2 rows, got 1"),
        ([0, 3], "names row 3, and logits has 3 rows"),
        ([0, -2], r"logits_rows\[1\] must be in \[-1, "),
        ([0, -1], r"-1 for all rows of requests\[0\] or for none"),
        ([0.0, 1.0], r"logits_rows\[0\] must be an integer"),
        (0, "logits_rows must be a list"),
        (torch.zeros(2, dtype=torch.int32, device="meta"), "must be on the host"),
    ],
)
def test_wrong_rows_are_refused_and_change_nothing(device, rows, message):
    sampler = make_sampler(VOCAB, device)
    request = add(sampler, temperature=1.0, n=2)
    with pytest.raises(ValueError, match=message):
        step(sampler, [request], torch.zeros(3, VOCAB), logits_rows=rows)
    step(sampler, [request], torch.zeros(3, VOCAB), logits_rows=[2, 2])
    assert [output.num_tokens for output in request.outputs] == [1, 1]


def test_a_sharded_step_writes_the_first_entries_of_larger_outputs(device):
    def run_step(sampler, view, size):
        requests = [add(sampler, sharding.PROMPT, **sharding.SETTINGS[name]) for name in ("filters", "top_p")]
        out = sampler.make_outputs(size)
        sampler.step(step_inputs(sampler, requests, view(sharding.tied_model([[1], [2]]).to(device))), out)
        return out.new_tokens[:2], out.status[:, :2], out.logprobs[:2]

    args = sharding.make_args(device)
    for found, _ in sharding.sharded(partial(run_step, size=5), args, sharding.WIDTHS[2]):
        torch.testing.assert_close(found, sharding.whole(partial(run_step, size=2), args), atol=1e-4, rtol=0)
