"""A user who asks for the backend gets it, or an error with its cause. Any other user gets SGLang's own sampler."""

import argparse
import dataclasses
import logging
import subprocess
import sys

import pytest

from tests.engines.sglang_in_process import scheduler_process
from tests.engines.sglang_processes import running
from trt_sampler.integrations.plug_in import SGLANG, UnsupportedEngine

# isort: split
from sglang.srt.layers import sampler as sglang_sampler
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.runtime_context import get_context
from sglang.srt.sampling.sampling_batch_info import SamplingFacts
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import ServerArgs

from trt_sampler.integrations.sglang import known
from trt_sampler.integrations.sglang import sampler as our_sampler
from trt_sampler.integrations.sglang.start_up import activate


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    with scheduler_process(tmp_path_factory.mktemp("sglang")) as start:
        yield start


def test_the_command_line_takes_the_backend(start):
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    assert parser.parse_args(["--model-path=m", "--sampling-backend=trt_sampler"]).sampling_backend == "trt_sampler"


@pytest.mark.parametrize("arguments", [{}, {"enable_deterministic_inference": True, "attention_backend": "triton"}])
def test_the_choice_holds_where_sglang_resets_it(start, device, arguments):
    start(device, **arguments)
    assert type(sglang_sampler.create_sampler()) is our_sampler.FusedSampler


@pytest.mark.parametrize("backend", [None, "pytorch"])
def test_another_choice_gets_stock_and_no_checks(start, monkeypatch, backend):
    start()  # an earlier engine in this process leaves nothing behind
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    monkeypatch.setattr(SGLANG, "installed_version", lambda: "9.0")
    start(sampling_backend=backend)
    assert type(sglang_sampler.create_sampler()) is sglang_sampler.Sampler


def test_loading_the_plug_in_imports_neither_sglangs_sampler_nor_flashinfer(tmp_path):
    script = """
import sys
from sglang.srt.plugins import load_plugins
load_plugins()
print(sorted({"flashinfer", "sglang.srt.layers.sampler", "trt_sampler"} & sys.modules.keys()))
"""
    with running(["-c", script], tmp_path, stdout=subprocess.PIPE, text=True) as process:
        assert process.communicate(timeout=120)[0] == "['trt_sampler']\n"


def test_speculation_is_said_to_stay_stock(start, caplog):
    start(speculative_algorithm="NGRAM")
    with caplog.at_level(logging.WARNING):
        sglang_sampler.create_sampler()
        sglang_sampler.create_sampler()  # as a draft model's runner does
    assert caplog.text.count("With NGRAM it has no part in a step that verifies drafts") == 1


def test_flashinfer_is_required(start, monkeypatch):
    import flashinfer

    monkeypatch.setattr(flashinfer, "__version__", "0.6.3")
    with pytest.raises(ImportError, match=r"needs FlashInfer 0\.6\.4 or later.*0\.6\.3.* that SGLang requires"):
        start()


@pytest.mark.skipif(SGLANG.is_new(), reason="try_release lists what is new in such a release")
def test_every_name_of_a_supported_release_is_known(start):
    start()
    survey = known.survey_settings(get_context().server_args) | known.survey_sampler(sglang_sampler.Sampler())
    assert survey.keys() - SGLANG.known(known.NAMES) == set()


@pytest.fixture
def forget(monkeypatch):
    """Makes the release a new one, and gives a function that takes a name from those that the plug-in knows."""
    monkeypatch.setattr(SGLANG, "installed_version", lambda: "9.0")
    monkeypatch.setattr(SamplingParams, "normalize", SamplingParams.normalize)  # to be restored
    our_sampler._announce.cache_clear()
    names = known.NAMES["1.0.1"]
    return lambda owner, name: monkeypatch.setitem(names, owner, " ".join(set(names[owner].split()) - {name}))


def test_a_new_release_runs_while_nothing_unknown_is_in_use_and_the_log_says_so(start, device, forget, caplog):
    forget("ServerArgs", "enable_custom_logit_processor")
    start(device)
    with caplog.at_level(logging.INFO):
        sglang_sampler.create_sampler()
    assert "active in SGLang 9.0" in caplog.text
    assert "This release is new to it" in caplog.text
    with pytest.raises(UnsupportedEngine, match=r"uses ServerArgs\.enable_custom_logit_processor, which"):
        start(device, enable_custom_logit_processor=True)


def test_an_unknown_member_of_the_sampler_is_refused_if_it_is_in_use(start, forget):
    forget("Sampler", "sampling_mask_max_tokens")
    start()
    with pytest.raises(UnsupportedEngine, match=r"uses Sampler\.sampling_mask_max_tokens, which"):
        sglang_sampler.create_sampler()


def test_a_request_that_sets_an_unknown_field_is_refused_by_name(start, forget):
    forget("SamplingParams", "min_p")
    start()
    SamplingParams(top_p=0.5).normalize(None)
    with pytest.raises(ValueError, match="does not know min_p"):
        SamplingParams(min_p=0.5).normalize(None)


def test_the_self_check_finds_a_filter_that_has_changed_its_meaning(start, forget, monkeypatch):
    forward = sglang_sampler.Sampler.forward
    start()

    def without_min_p(sampler, output, info, *args):
        return forward(sampler, output, dataclasses.replace(info, min_ps=info.min_ps * 0), *args)

    monkeypatch.setattr(sglang_sampler.Sampler, "forward", without_min_p)
    with pytest.raises(UnsupportedEngine, match=r"different kept sets for .*'min_p': 0\.3"):
        sglang_sampler.create_sampler()


@pytest.mark.parametrize(
    ("owner", "name", "message"),
    [
        (sglang_sampler, "register_sampler_backend", "layers.sampler has no register_sampler_backend"),
        (sglang_sampler, "Sampler", "no usable sglang.srt.layers.sampler:Sampler"),
        (sglang_sampler.Sampler, "_sync_token_ids_across_tp", "Sampler has no _sync_token_ids_across_tp"),
        (SamplingFacts, "need_top_p", "SamplingFacts has no need_top_p"),
    ],
)
def test_a_missing_member_is_named(start, monkeypatch, owner, name, message):
    monkeypatch.delattr(owner, name)
    with pytest.raises(UnsupportedEngine, match=message):
        start()


def test_a_missing_field_is_named(start, monkeypatch):
    monkeypatch.delitem(LogitsProcessorOutput.__dataclass_fields__, "sampling_mask_output")
    monkeypatch.delattr(LogitsProcessorOutput, "sampling_mask_output")  # its default
    with pytest.raises(UnsupportedEngine, match="LogitsProcessorOutput has no sampling_mask_output"):
        start()


def test_a_changed_signature_is_named(start, monkeypatch):
    monkeypatch.setattr(sglang_sampler.Sampler, "forward", lambda self, logits_output, batch: None)
    with pytest.raises(UnsupportedEngine, match=r"Sampler.forward takes \['logits_output', 'batch'\]"):
        start()


@pytest.mark.parametrize(
    ("arguments", "flag"),
    [
        ({"use_ray": True}, "--use-ray"),
        ({"rl_on_policy_target": "fsdp", "attention_backend": "triton"}, "--rl-on-policy-target"),
    ],
)
def test_a_mode_that_would_bypass_the_backend_is_refused(start, arguments, flag):
    with pytest.raises(UnsupportedEngine, match=f"{flag} is set, and .* leave out --sampling-backend trt_sampler"):
        start(**arguments)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"device": "xpu"}, "--device is xpu"),
        ({"dllm_algorithm": "LowConfidence"}, "--dllm-algorithm is set"),
        ({"elastic_ep_backend": "mooncake"}, "--elastic-ep-backend is set"),
        ({"enable_watermark": True}, "--enable-watermark is set"),
    ],
)
def test_a_mode_that_needs_other_hardware_or_models_is_refused(start, setting, message):
    start(sampling_backend=None)
    get_context().override("test", **setting)
    with pytest.raises(UnsupportedEngine, match=message):
        activate(get_context(), "trt_sampler")
