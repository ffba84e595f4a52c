"""Thinking budgets and `extra_args` in a running vLLM: on the GPU where there is one, and else on the CPU."""

import dataclasses
import random

import pytest
import torch

from tests.support import make_sampler, require_engine
from trt_sampler.integrations.plug_in import VLLM

require_engine(VLLM)

from vllm.exceptions import VLLMValidationError  # noqa: E402
from vllm.reasoning import ReasoningParser, ReasoningParserManager  # noqa: E402
from vllm.sampling_params import StructuredOutputsParams  # noqa: E402
from vllm.v1.engine.input_processor import InputProcessor  # noqa: E402

from tests.engines.vllm_comparison import compare, generate, on  # noqa: E402
from tests.engines.vllm_engines import END, VOCAB_SIZE, worker_of  # noqa: E402
from tests.toy_engine import Entry, with_random_extras  # noqa: E402
from trt_sampler import Request, SamplingParams, StepInputs  # noqa: E402
from trt_sampler.engine import EXTRA_SETTINGS  # noqa: E402
from trt_sampler.integrations.vllm import scheduler  # noqa: E402
from trt_sampler.integrations.watermark_key import VARIABLE  # noqa: E402

IDS = range(6)  # the likely tokens, among which the thinking tags are too
START, NATURAL_END, FORCED_END = [0], [1, 2], [3, 1, 2]
TABLE = torch.randn(VOCAB_SIZE, VOCAB_SIZE, generator=torch.Generator().manual_seed(0))
TABLE[:, : len(IDS)] += 9


@pytest.fixture
def set_tags(llm, monkeypatch):
    """The toy tokenizer has no reasoning parser, which alone can make the two ends differ."""

    def set_tags(start, natural_end, forced_end):
        config = worker_of(llm).vllm_config.reasoning_config
        monkeypatch.setattr(config, "_reasoning_start_token_ids", start)
        monkeypatch.setattr(config, "_natural_reasoning_end_token_ids", natural_end)
        monkeypatch.setattr(config, "_reasoning_end_token_ids", forced_end)
        worker_of(llm).reset()

    return set_tags


def has_drafts(llm):
    return llm.llm_engine.vllm_config.speculative_config is not None


def on_table(llm, mode="raw_logprobs"):
    worker = worker_of(llm)
    worker.reinstall(mode)
    worker.table = TABLE
    return worker


def own_tokens(prompt, params):
    """What `TorchSampler` makes of the table."""
    sampler = make_sampler(VOCAB_SIZE)
    sampler.add_request(Request(prompt, params))
    out, tokens = sampler.make_outputs(1), list(prompt)
    for _ in range(params.max_tokens):
        sampler.step(StepInputs(logits=TABLE[tokens[-1:]], slots=torch.zeros(1, dtype=torch.int32)), out)
        tokens.append(int(out.new_tokens[0]))
    return tokens[len(prompt) :]


def as_vllm(params, **more):
    """vLLM's settings, with those that it lacks in `extra_args`."""
    names = ("temperature", "top_k", "top_p", "seed", "max_tokens", "thinking_token_budget")
    names += "repetition_penalty", "frequency_penalty", "presence_penalty"
    given = {name: value for name, value in vars(params).items() if value != getattr(SamplingParams, name)}
    extra_args = {name: given[name] for name in EXTRA_SETTINGS if name in given and name not in names}
    return {name: given[name] for name in names if name in given} | {
        "extra_args": extra_args | more,
        "ignore_eos": True,
    }


def thinking_requests(seed, count):
    rng = random.Random(seed)
    return [
        (
            rng.choices(IDS, k=rng.choice([2, 14])) + rng.choice([START, START, [*START, 4, 3], [*START, 3, 1], []]),
            {"max_tokens": 6, "temperature": rng.choice([0.0, 1.0]), "logprobs": 2, "ignore_eos": True, "seed": number}
            | {"thinking_token_budget": rng.choice([0, 1, 2, 3, 2**40, None]), "allowed_token_ids": [0, 1, 2, 4]},
        )
        for number in range(count)
    ]


@on("plain", "ngram")
def test_a_thinking_budget_forces_what_vllms_kernel_does_without_running_it(llm, set_tags, mocker):
    set_tags(START, NATURAL_END, FORCED_END)
    edit = mocker.spy(type(worker_of(llm).ours[0].fallback), "edit")
    _, seen = compare(llm, thinking_requests(1, 14), "raw_logprobs")
    assert seen["forced"] > 10
    assert bool(seen["forced_after_draft"]) == has_drafts(llm)
    assert not edit.called


@on("plain")
def test_a_forced_end_that_closes_no_block_is_left_to_vllm(llm, set_tags):
    set_tags(START, [1], [3, 4])
    (output,), _ = compare(llm, [(START, {"max_tokens": 4, "thinking_token_budget": 0})], "raw_logprobs")
    assert output.token_ids == [3, 4, 3, 4]


@on("plain")
def test_a_budget_forces_nothing_into_a_tool_call_or_a_later_turn(llm, set_tags, monkeypatch):
    class Parser(ReasoningParser):
        implicit_reasoning_end_token_ids = frozenset([5])

    Parser.__abstractmethods__ = frozenset()
    monkeypatch.setitem(ReasoningParserManager.reasoning_parsers, "toy", Parser)
    monkeypatch.setattr(worker_of(llm).vllm_config.reasoning_config, "reasoning_parser", "toy")
    set_tags(START, NATURAL_END, FORCED_END)
    settings = {"max_tokens": 1, "thinking_token_budget": 0, "logit_bias": {9: 50}}
    outputs = generate(llm, [([*START, token], settings) for token in (4, 5, END)])
    assert [output.token_ids for output in outputs] == [FORCED_END[:1], [9], [9]]


@on("plain", "ngram")
def test_random_extra_settings_give_the_tokens_of_a_request_through_preemption_and_reused_slots(llm):
    rng, entries = random.Random(2), []
    for seed in range(14):
        fields = {"temperature": rng.choice([0.0, 0.75, 1.5]), "top_k": rng.choice([None, 5]), "seed": seed}
        fields |= {"top_p": rng.choice([None, 0.875]), "repetition_penalty": 1.25, "frequency_penalty": 0.5}
        entry = Entry(SamplingParams(**fields, max_tokens=7), rng.choices(IDS, k=14), [0] * 2)
        entries.append(with_random_extras(rng, entry, IDS))
    # A processor that changes nothing still sends its request through vLLM's own edits.
    requests = [(e.prompt, as_vllm(e.params, **{"set": (0, 0.0)} if at % 2 else {})) for at, e in enumerate(entries)]
    worker = on_table(llm)
    outputs = generate(llm, requests)
    assert [output.token_ids for output in outputs] == [own_tokens(each.prompt, each.params) for each in entries]
    assert worker.seen["readmitted"]
    assert bool(worker.seen["accepted"]) == has_drafts(llm)


@on("plain")
def test_a_custom_processor_neither_drops_nor_doubles_an_extra_setting(llm):
    edits = [{"penalty_last_n": 2}, {"dry_multiplier": 9.0, "dry_allowed_length": 1}, {"no_repeat_ngram_size": 2}]
    settings = [SamplingParams(temperature=0, repetition_penalty=4.0, max_tokens=5, **edit) for edit in edits]
    on_table(llm)
    outputs = generate(llm, [([*IDS, 2, 0, 5, 3], as_vllm(params, set=(0, 0.0))) for params in settings])
    assert [output.token_ids for output in outputs] == [own_tokens([*IDS, 2, 0, 5, 3], params) for params in settings]


@on("plain")
def test_a_neighbour_whose_logprobs_vllm_computes_changes_no_processed_ones(llm):
    filtered = ([1], {"seed": 1, "max_tokens": 2, "logprobs": 3, "extra_args": {"epsilon_cutoff": 0.15}})
    on_table(llm, "processed_logprobs")
    (alone,), (beside, _) = (
        generate(llm, [filtered]),
        generate(llm, [filtered, ([2], {"max_tokens": 2, "logprobs": -1})]),
    )
    with pytest.raises(VLLMValidationError, match="epsilon_cutoff cannot go with more than 2048 processed"):
        generate(llm, [(filtered[0], filtered[1] | {"logprobs": -1})])
    for found, expected in zip(beside.logprobs, alone.logprobs, strict=True):
        assert {id_: each.logprob for id_, each in found.items()} == pytest.approx(
            {id_: each.logprob for id_, each in expected.items()}, abs=1e-5
        )
    probabilities = TABLE[1].softmax(0)
    kept = probabilities[probabilities >= 0.15].sum()
    assert alone.logprobs[0][alone.token_ids[0]].logprob == pytest.approx(
        float((probabilities[alone.token_ids[0]] / kept).log()), abs=1e-4
    )


@pytest.mark.parametrize(
    ("extra_args", "others", "message"),
    [
        ({"typical_p": 2}, {}, r"typical_p must be in \[0, 1\]"),
        ({"dry_multiplier": "much"}, {}, "dry_multiplier must be a number"),
        ({"forced_token_ids": [VOCAB_SIZE]}, {}, "forced_token_ids holds id 2100, outside the vocabulary"),
        (
            {"dry_multiplier": 1, "dry_breaker_ids": [[i] * 64 for i in range(80)]},
            {},
            "dry_breaker_ids would take 5201 ids",
        ),
        ({"watermark_key": 1}, {"temperature": 0}, "watermark_key needs a draw"),
        ({"top_p_decay": 0.5}, {}, "top_p_decay is not among the extra settings"),
        ({"thinking_start_ids": [1]}, {}, "thinking_start_ids cannot act without thinking_token_budget"),
        ({"thinking_start_ids": [1]}, {"thinking_token_budget": 1}, "needs thinking_end_ids"),
        ({"typical_p": 0.5}, {"trace_decode_token_ids": [1]}, "typical_p cannot go with trace_decode_token_ids"),
        (
            {"forced_token_ids": [1]},
            {"structured_outputs": StructuredOutputsParams(regex="a")},
            "forced_token_ids cannot go with structured_outputs",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@on("plain")
def test_the_front_end_refuses_bad_extra_args_by_name(llm, extra_args, others, message):
    with pytest.raises(VLLMValidationError, match=message):
        generate(llm, [([1], {"extra_args": extra_args, **others})])
    assert not llm.llm_engine.has_unfinished_requests()


@on("plain")
def test_a_prompt_id_without_a_logit_is_refused_where_a_setting_would_edit_it(llm, mocker):
    mocker.patch.object(InputProcessor, "_validate_model_inputs")  # as for a tokenizer that is larger than the head
    with pytest.raises(VLLMValidationError, match="the prompt holds id 2100"):
        generate(llm, [([1, VOCAB_SIZE], {"extra_args": {"no_repeat_ngram_size": 1}})])


@on("plain")
def test_the_front_end_leaves_vllms_own_worker_alone(llm, mocker):
    config, bad = llm.llm_engine.vllm_config, {"max_tokens": 1, "extra_args": {"typical_p": 2}}
    mocker.patch.object(config.parallel_config, "worker_cls", "vllm.v1.worker.gpu_worker.Worker")
    worker_of(llm).uninstall()
    assert generate(llm, [([1], bad)])[0].finish_reason == "length"


@on("plain", "ngram")
def test_the_servers_key_marks_every_request_that_samples_and_is_in_no_log(llm, mocker, monkeypatch):
    key, info = 123456789123, mocker.spy(scheduler.logger, "info")
    monkeypatch.setenv(VARIABLE, hex(key))
    on_table(llm)
    line = info.call_args.args[0]
    assert "server's watermark key" in line
    assert str(key) not in line
    assert hex(key) not in line

    sampled = {"temperature": 2.0, "seed": 1, "max_tokens": 8}
    settings = [SamplingParams(**sampled), SamplingParams(**sampled, typical_p=0.9), SamplingParams(max_tokens=3)]
    requests = [([1], {"temperature": 0} | as_vllm(params)) for params in settings]
    outputs = generate(llm, requests)
    marked = [dataclasses.replace(params, watermark_key=key) for params in settings[:2]] + settings[2:]
    assert [output.token_ids for output in outputs] == [own_tokens([1], params) for params in marked]
    assert outputs[0].token_ids != own_tokens([1], settings[0])
