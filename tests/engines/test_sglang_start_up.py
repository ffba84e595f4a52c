"""A user who asks for the backend gets it, or an error with its cause. Any other user gets SGLang's own sampler."""

import argparse
import dataclasses
import sys
from unittest import mock

import pytest

from tests.engines.sglang_in_process import installed, make_request, scheduler_process
from trt_sampler.integrations.plug_in import ENGINE_DRAFTS, SGLANG, UnsupportedEngine
from trt_sampler.integrations.sglang import extras, interfaces, known
from trt_sampler.integrations.sglang.start_up import activate

# isort: split
from sglang.srt.layers import sampler as sglang_sampler
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components import internal_state
from sglang.srt.runtime_context import get_context, get_exec
from sglang.srt.sampling import penalties
from sglang.srt.sampling.sampling_batch_info import SamplingFacts
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.sampling.sampling_pipeline import SamplingPipeline
from sglang.srt.server_args import ServerArgs
from sglang.srt.speculative import eagle_worker_common

NGRAM = {"speculative_algorithm": "NGRAM"}


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    with scheduler_process(tmp_path_factory.mktemp("sglang")) as start:
        yield start


def test_the_command_line_takes_the_backend(start):
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    assert parser.parse_args(["--model-path=m", "--sampling-backend=trt_sampler"]).sampling_backend == "trt_sampler"


def test_the_choice_holds_where_sglang_resets_it_and_nothing_starts_without_the_hook(start):
    start(enable_deterministic_inference=True, attention_backend="triton")
    assert get_exec().kernel.sampling_backend == "trt_sampler"
    with pytest.raises(ValueError, match="Unknown sampling backend 'trt_sampler'"):
        sglang_sampler.create_sampler()


def test_another_choice_gets_stock_and_no_checks(start, monkeypatch):
    start()  # an earlier engine in this process leaves nothing behind
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    monkeypatch.setattr(SGLANG, "installed_version", lambda: "9.0")
    start(sampling_backend=None)
    assert type(sglang_sampler.create_sampler()) is sglang_sampler.Sampler


def test_flashinfer_is_required(start, monkeypatch):
    import flashinfer

    monkeypatch.setattr(flashinfer, "__version__", "0.6.3")
    with pytest.raises(ImportError, match=r"needs FlashInfer 0\.6\.4 or later.*0\.6\.3.* that SGLang requires"):
        start()


@pytest.mark.parametrize(
    ("options", "variable", "words"),
    [
        ({"speculative_algorithm": "DFLASH"}, None, "SGLang draws and verifies the drafts, since DFLASH has"),
        ({"speculative_accept_threshold_acc": 0.5}, None, "verifies the drafts, since an acceptance threshold"),
        ({}, "SGLANG_SIMULATE_ACC_LEN", "verifies the drafts, since SGLANG_SIMULATE_ACC_LEN is set"),
        ({"speculative_num_draft_tokens": 999}, None, "verifies the drafts, since a request has more than"),
        ({"enable_multi_layer_eagle": True}, None, "It verifies the drafts. SGLang draws the drafts, since --enable"),
        ({}, ENGINE_DRAFTS, f"It verifies the drafts. SGLang draws the drafts, since {ENGINE_DRAFTS} is set"),
        ({"speculative_use_rejection_sampling": True}, ENGINE_DRAFTS, "verifies the drafts, since --speculative-use"),
    ],
)
def test_the_log_line_names_what_stays_sglangs(start, monkeypatch, options, variable, words):
    start(**NGRAM)
    get_context().override("test", **{"speculative_algorithm": "EAGLE", "speculative_eagle_topk": 1} | options)
    if variable:
        monkeypatch.setenv(variable, "1")
    engine = installed()
    assert words in engine.line
    assert (engine.ours.bind_verify == engine.theirs.bind_verify) == ("It verifies" not in words)


def test_an_acceptance_threshold_cannot_be_lowered_later(start):
    start(**NGRAM)
    installed()
    controller = internal_state.SchedulerInternalStateController(mock.Mock(), False)
    with pytest.raises(internal_state.UpdateRejected, match="speculative_accept_threshold_acc must stay at 1"):
        controller._update_handlers()["speculative_accept_threshold_acc"].validate(
            "speculative_accept_threshold_acc", 0.5
        )


@pytest.mark.parametrize(
    ("settings", "is_left_out", "cause"),
    [
        ({"custom_params": {"watermark_key": 12345}}, False, "watermark_key reads the request's tokens"),
        ({"custom_params": {"penalty_last_n": 4}}, False, "penalty_last_n"),
        ({"custom_params": {"top_p_base": "filtered"}}, False, "top_p_base cannot go with SGLang's top-p"),
        ({"custom_params": {"typical_p": "high"}}, False, "typical_p"),
        ({"custom_params": {"forced_token_ids": [10**6]}}, False, "forced_token_ids"),
        ({"custom_params": {"forced_token_ids": [1]}, "regex": "a"}, False, "cannot go with a grammar"),
        ({"custom_params": {"top_n_sigma": 1}, "beam_width": 2}, False, "top_n_sigma cannot go with beam_width"),
        ({"custom_params": {"top_n_sigma": 1}}, True, "top_n_sigma cannot go with drafts that SGLang verifies"),
    ],
)
def test_custom_params_that_cannot_be_served_are_refused_by_name_unless_a_processor_has_them(
    start, settings, is_left_out, cause
):
    start()
    scheduler, request, with_processor = mock.Mock(spec=Scheduler), make_request(**settings), make_request(**settings)
    scheduler._add_request_to_queue, with_processor.custom_logit_processor = lambda request: None, "pickled"
    extras.check_requests(scheduler, installed().ours.slots.extras.limits, is_left_out)
    scheduler._add_request_to_queue(request), scheduler._add_request_to_queue(with_processor)
    assert cause in request.to_finish.message
    assert "12345" not in request.to_finish.message
    assert with_processor.to_finish is extras.read(with_processor) is extras.read(request) is None


@pytest.mark.skipif(SGLANG.is_new(), reason="try_release lists what is new in such a release")
def test_every_name_of_a_supported_release_is_known(start):
    start()
    engine = installed()
    survey = known.survey_settings(get_context().server_args) | known.survey_sampler(engine.theirs.sampler, engine.pool)
    assert survey.keys() == SGLANG.known(known.NAMES)


@pytest.fixture
def forget(monkeypatch):
    """Makes the release a new one, and gives a function that takes a name from those that the plug-in knows."""
    monkeypatch.setattr(SGLANG, "installed_version", lambda: "9.0")
    monkeypatch.setattr(SamplingParams, "normalize", SamplingParams.normalize)  # to be restored
    names = known.NAMES["1.0.1"]
    return lambda owner, name: monkeypatch.setitem(names, owner, " ".join(set(names[owner].split()) - {name}))


def test_a_new_release_runs_while_nothing_unknown_is_in_use_and_the_log_says_so(start, device, forget):
    forget("ServerArgs", "speculative_ngram_match_type")
    start(device, **NGRAM)
    assert "active in SGLang 9.0" in (line := installed().line)
    assert "This release is new to it" in line
    with pytest.raises(UnsupportedEngine, match=r"uses ServerArgs\.speculative_ngram_match_type, which"):
        start(device, **NGRAM, speculative_ngram_match_type="PROB")


def test_an_unknown_member_of_the_sampler_is_refused_if_it_is_in_use(start, forget):
    forget("Sampler", "sampling_mask_max_tokens")
    start()
    with pytest.raises(UnsupportedEngine, match=r"uses Sampler\.sampling_mask_max_tokens, which"):
        installed()


def test_a_request_that_sets_an_unknown_field_is_refused_by_name(start, forget):
    forget("SamplingParams", "min_p")
    start()
    SamplingParams(top_p=0.5).normalize(None)
    with pytest.raises(ValueError, match="does not know min_p"):
        SamplingParams(min_p=0.5).normalize(None)


def without_min_p(forward):
    return lambda sampler, output, info, *args: forward(
        sampler, output, dataclasses.replace(info, min_ps=info.min_ps * 0), *args
    )


@pytest.mark.parametrize(
    ("owner", "name", "change", "message"),
    [
        (sglang_sampler.Sampler, "forward", without_min_p, r"different kept sets for .*'min_p': 0\.3"),
        (penalties, "apply_scaling_penalties", lambda _: lambda *_: None, "different .* for .*repetition_penalty"),
        (penalties.PenaltyRows, "apply_verify", lambda _: lambda *_: None, "different accepted rows"),
    ],
)
def test_the_self_check_finds_a_setting_that_has_changed_its_meaning(
    start, forget, monkeypatch, owner, name, change, message
):
    start(**NGRAM)
    monkeypatch.setattr(owner, name, change(getattr(owner, name)))
    with pytest.raises(UnsupportedEngine, match=message):
        installed()


@pytest.mark.parametrize(
    ("owner", "name", "new", "message"),
    [
        (sglang_sampler, "Sampler", None, "no usable sglang.srt.layers.sampler:Sampler"),
        (SamplingFacts, "sanitize", None, "SamplingFacts has no sanitize"),
        (SamplingPipeline, "sample", lambda self, batch: None, r"SamplingPipeline.sample takes \['batch'\]"),
        (eagle_worker_common, "accept_draft_tree", lambda: None, "no longer uses eagle_sample, so a hook would have"),
    ],
)
def test_a_member_that_is_gone_changed_or_bypassed_is_named(monkeypatch, owner, name, new, message):
    monkeypatch.delattr(owner, name) if new is None else monkeypatch.setattr(owner, name, new)
    with pytest.raises(UnsupportedEngine, match=message):
        interfaces.SAMPLING.require(), interfaces.VERIFYING.require()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"device": "xpu"}, "--device is xpu"),
        ({"dllm_algorithm": "LowConfidence"}, "--dllm-algorithm is set"),
        ({"elastic_ep_backend": "mooncake"}, "--elastic-ep-backend is set"),
        ({"enable_watermark": True}, "--enable-watermark is set"),
        ({"rl_on_policy_target": "fsdp"}, "--rl-on-policy-target is set"),
        ({"use_ray": True}, "--use-ray is set, and .* leave out --sampling-backend trt_sampler"),
    ],
)
def test_a_mode_that_cannot_be_served_is_refused(start, setting, message):
    start(sampling_backend=None)
    get_context().override("test", **setting)
    with pytest.raises(UnsupportedEngine, match=message):
        activate(get_context(), "trt_sampler")
