"""Forced tokens, the thinking budget, repetition detection and the watermark refuse bad input by name."""

import pickle
from dataclasses import replace

import pytest

from tests.sampler.test_bad_input import refused, unchanged
from tests.support import add, make_sampler
from trt_sampler import SamplingParams

VOCAB = 12
THINKING = {"thinking_token_budget": 2, "thinking_start_ids": [7], "thinking_end_ids": [9]}
LOOPS = {"max_pattern_size": 3, "min_count": 2}
KEY = 987654321987654321


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"forced_token_ids": 3}, ["forced_token_ids", "a list"]),
        ({"forced_token_ids": [1, -1]}, ["forced_token_ids[1]", -1]),
        ({"thinking_token_budget": 2}, ["thinking_token_budget needs thinking_start_ids and thinking_end_ids"]),
        (THINKING | {"thinking_end_ids": None}, ["thinking_token_budget needs thinking_end_ids"]),
        (THINKING | {"thinking_token_budget": None}, ["thinking_start_ids", "without thinking_token_budget"]),
        ({"thinking_forced_ids": [9]}, ["thinking_forced_ids", "without thinking_token_budget"]),
        (THINKING | {"thinking_token_budget": -1}, ["thinking_token_budget", -1]),
        (THINKING | {"thinking_start_ids": []}, ["thinking_start_ids must not be empty"]),
        (THINKING | {"thinking_start_ids": "<think>"}, ["thinking_start_ids", "<think>"]),
        (THINKING | {"thinking_start_ids": [9]}, ["thinking_start_ids and thinking_end_ids must differ"]),
        (THINKING | {"thinking_forced_ids": [9, 5]}, ["thinking_forced_ids must end with", [9], [9, 5]]),
        ({"repetition_detection": True}, ["repetition_detection", "a dict"]),
        ({"repetition_detection": {"min_count": 2}}, ["repetition_detection needs max_pattern_size"]),
        ({"repetition_detection": LOOPS | {"count": 2}}, ["repetition_detection", "'count'"]),
        ({"repetition_detection": LOOPS | {"min_count": 1}}, ["repetition_detection's min_count", 1]),
        ({"repetition_detection": LOOPS | {"max_pattern_size": 0}}, ["repetition_detection's max_pattern_size", 0]),
        ({"repetition_detection": LOOPS | {"min_pattern_size": 4}}, ["repetition_detection's min_pattern_size", 4]),
        ({"watermark_context": 0}, ["watermark_context", 0]),
        ({"watermark_context": 65}, ["watermark_context", 65]),
        ({"use_beam_search": True, "forced_token_ids": [1]}, ["beam search", "forced_token_ids"]),
        ({"use_beam_search": True, **THINKING}, ["beam search", "thinking_token_budget"]),
        ({"use_beam_search": True, "repetition_detection": LOOPS}, ["beam search", "repetition_detection"]),
    ],
    ids=str,
)
def test_settings_that_no_model_could_take(settings, words):
    with refused(*words):
        SamplingParams(**settings)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"forced_token_ids": [1, VOCAB]}, ["forced_token_ids", VOCAB]),
        ({"forced_token_ids": [1, VOCAB], "max_tokens": 1}, ["forced_token_ids", VOCAB]),
        ({"forced_token_ids": [1] * 5}, ["forced_token_ids", "max_forced_tokens=4"]),
        (THINKING | {"thinking_start_ids": [VOCAB]}, ["thinking_start_ids", VOCAB]),
        (THINKING | {"thinking_end_ids": [VOCAB]}, ["thinking_end_ids", VOCAB]),
        (THINKING | {"thinking_forced_ids": [VOCAB, 9]}, ["thinking_forced_ids", VOCAB]),
        (THINKING | {"thinking_forced_ids": [1] * 7 + [9]}, ["thinking_forced_ids", "max_word_tokens=8"]),
    ],
    ids=str,
)
def test_settings_that_this_sampler_cannot_take_change_nothing(device, settings, words):
    sampler = make_sampler(VOCAB, device, max_forced_tokens=4, max_word_tokens=8)
    running = add(sampler, **THINKING)
    with unchanged(sampler), refused(*words):
        add(sampler, **settings)
    with unchanged(sampler), refused(*words):
        sampler.update_params(running, SamplingParams(**settings))
    assert running.params == SamplingParams(**THINKING)


@pytest.mark.parametrize(
    "settings",
    [{"watermark_key": KEY * 10**6}, {"watermark_key": str(KEY)}, {"watermark_key": KEY, "use_beam_search": True}],
    ids=["too long", "a string", "beams"],
)
def test_an_error_does_not_show_the_key(settings):
    with refused("watermark_key") as raised:
        SamplingParams(**settings)
    assert str(KEY)[:8] not in str(raised.value)


def test_printed_settings_do_not_show_the_key():
    assert str(KEY) not in repr(SamplingParams(temperature=1.0, watermark_key=KEY))


def test_checked_repetition_settings_cannot_be_changed_behind_the_check():
    given = dict(LOOPS)
    params = SamplingParams(repetition_detection=given)
    given["min_count"] = 0
    for each in (params, replace(params), pickle.loads(pickle.dumps(params))):
        assert each.repetition_detection == LOOPS | {"min_pattern_size": 1}
        with pytest.raises(TypeError, match="read-only"):
            each.repetition_detection["min_count"] = 0


@pytest.mark.parametrize(
    ("keyword", "advice"),
    [
        ("stop", "use stop_token_ids, or for strings .*Detokenizer"),
        ("num_beams", "use use_beam_search=True with best_of"),
        ("max_new_tokens", "use max_tokens"),
        ("max_length", "use max_tokens, which counts only the output"),
        ("json_schema", "use sample_async.*SchemaCompiler"),
        ("temprature", "use temperature"),
        ("mirostat", "docs/settings.md"),
    ],
)
def test_an_unknown_keyword_says_what_to_use(keyword, advice):
    with pytest.raises(TypeError, match=f"no setting '{keyword}': {advice}"):
        SamplingParams(**{keyword: 1})
