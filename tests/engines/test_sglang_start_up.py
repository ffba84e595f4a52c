"""A user who asks for the backend gets it, or an error with its cause. Any other user gets SGLang's own sampler."""

import argparse
import logging
import subprocess
import sys

import pytest

from tests.engines.sglang_in_process import scheduler_process
from tests.engines.sglang_processes import running
from trt_sampler.integrations.plug_in import Engine, UnsupportedEngine

# isort: split
from sglang.srt.layers import sampler as sglang_sampler
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.runtime_context import get_context
from sglang.srt.sampling.sampling_batch_info import SamplingFacts
from sglang.srt.server_args import ServerArgs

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
    monkeypatch.setattr(Engine, "installed_version", lambda _: "9.0")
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
    assert caplog.text.count("with NGRAM trt_sampler has no part in a step that verifies drafts") == 1


def test_flashinfer_is_required(start, monkeypatch):
    import flashinfer

    monkeypatch.setattr(flashinfer, "__version__", "0.6.3")
    with pytest.raises(ImportError, match=r"needs FlashInfer 0\.6\.4 or later.*0\.6\.3"):
        start()


def test_another_version_is_refused(start, monkeypatch):
    monkeypatch.setattr(Engine, "installed_version", lambda _: "1.1.0")
    with pytest.raises(UnsupportedEngine, match=r"SGLang 1\.1\.0 is installed. It supports sglang==1\.0\.\*"):
        start()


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
        ({"enable_watermark": True}, "--enable-watermark is set"),
    ],
)
def test_a_mode_that_needs_other_hardware_or_models_is_refused(start, setting, message):
    start(sampling_backend=None)
    get_context().override("test", **setting)
    with pytest.raises(UnsupportedEngine, match=message):
        activate(get_context(), "trt_sampler")
