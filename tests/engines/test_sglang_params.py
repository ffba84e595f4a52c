"""`from_sglang` against SGLang's own settings, penalties and filters."""

import random
from types import SimpleNamespace

import pytest
import torch

from tests.sampler.helpers import assert_probs, final_probs, random_logits
from tests.support import require_engine
from trt_sampler.integrations.params import from_openai, from_sglang
from trt_sampler.integrations.plug_in import SGLANG

require_engine(SGLANG)

import msgspec  # noqa: E402
from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest, CompletionRequest  # noqa: E402
from sglang.srt.layers.sampler import top_k_top_p_min_p_filter_sorted_probs_torch  # noqa: E402
from sglang.srt.sampling.penalties import PenaltyRows, PenaltyStatePool  # noqa: E402
from sglang.srt.sampling.sampling_params import SamplingParams  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:unknown settings")

VOCAB, END = 60, 2
TOKENIZER = SimpleNamespace(eos_token_id=END, additional_stop_token_ids=None, encode=lambda text, **_: [0])
CHOICES = {
    **{"temperature": [0, 0.6, 1.5], "top_k": [-1, 4, 20], "top_p": [0.5, 0.9], "min_p": [0.02, 0.2]},
    **{"min_new_tokens": [2, 9], "stop_token_ids": [[3, 5]], "ignore_eos": [True]},
}
ADDITIVE = {"frequency_penalty": [0.3], "presence_penalty": [-0.5, 1], "logit_bias": [{"1": 1.5, "7": -2.0}]}


def sglangs_probs(params, row, output):
    """In the order of its sampling pipeline: the penalties, the bias, the temperature and the filters."""
    logits, pool = row[None].clone(), PenaltyStatePool(VOCAB, "cpu")
    request = SimpleNamespace(
        sampling_params=params, output_ids=output, penalty_index=None, eos_token_ids={END}, tokenizer=TOKENIZER
    )
    pool.alloc([request])
    pool.reset_history([request])
    if request.penalty_index is not None:
        index = torch.tensor([request.penalty_index])
        PenaltyRows.build(pool, index, index.numpy()).apply(logits)
    for token, bias in (params.logit_bias or {}).items():
        logits[0, int(token)] += bias
    probs, ids = (logits.double() / params.temperature).softmax(1).sort(descending=True)
    top_p = params.top_p if params.top_p < 1 else 2  # or it cuts the tail wherever a sum rounds to above 1
    top_k_top_p_min_p_filter_sorted_probs_torch(
        probs, *map(torch.tensor, ([params.top_k], [top_p], [params.min_p])), True
    )
    return (probs / probs.sum())[0, ids[0].argsort()]


@pytest.mark.parametrize("seed", range(60))
def test_the_distribution_is_sglangs(device, seed):
    rng = random.Random(seed)
    choices = CHOICES | (ADDITIVE if seed % 2 else {"repetition_penalty": [0.7, 1.6]})
    fields = {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.6}
    row, prompt, output = random_logits(VOCAB, seed=seed), [0, 1, 6], rng.choices([1, 7, 8, 9], k=6)
    row[:10] += 3
    theirs = SamplingParams(**fields)
    theirs.normalize(TOKENIZER)
    theirs.verify(VOCAB)
    for form in (fields, theirs, msgspec.structs.asdict(theirs)):
        settings = {
            name: x for name, x in vars(from_sglang(form, end_id=END)).items() if not name.startswith("logprob")
        }
        assert_probs(final_probs(device, row, prompt, output, **settings), sglangs_probs(theirs, row, output), 1e-5)


def test_the_defaults_are_sglangs():
    unset, theirs = from_sglang({}), from_sglang(SamplingParams(watermark={}))
    assert (unset.temperature, unset.max_tokens) == (theirs.temperature, theirs.max_tokens)


def test_every_field_is_known():
    with pytest.raises(ValueError, match=r"^unknown settings: novel\."):
        from_sglang(dict.fromkeys([*SamplingParams.__struct_fields__, "novel"], 1))


@pytest.mark.parametrize("kind", [ChatCompletionRequest, CompletionRequest])
def test_every_field_of_a_request_to_its_server_is_known(kind):
    with pytest.raises(ValueError, match=r"^unknown settings: novel\."):
        from_openai(dict.fromkeys([*kind.model_fields, "novel"], 1))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *{"stop": "x", "stop_regex": "x+", "regex": "a+", "json_schema": "{}", "beam_width": 2}.items(),
        *{"custom_params": {"thinking_budget": 5}, "watermark": {"enabled": True}}.items(),
    ],
)
def test_what_cannot_be_honoured_is_named_unless_it_is_ignored(name, value):
    theirs = SamplingParams(**{name: value})
    theirs.normalize(TOKENIZER)
    with pytest.raises(ValueError, match=f"support {name}"):
        from_sglang(theirs)
    assert from_sglang(theirs, ignore=[name]) == from_sglang(SamplingParams())
