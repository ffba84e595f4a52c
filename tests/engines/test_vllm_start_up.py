"""Whether the plug-in starts: in a release that it knows, in a new one, and with options that it cannot serve."""

from unittest import mock

import pytest
import torch

from tests.support import require_engine
from trt_sampler.integrations.plug_in import VLLM

require_engine(VLLM)

from triton.runtime.jit import KernelInterface  # noqa: E402
from vllm.exceptions import VLLMValidationError  # noqa: E402
from vllm.platforms import current_platform  # noqa: E402
from vllm.v1.core.sched.scheduler import Scheduler  # noqa: E402
from vllm.v1.watermarking.gpu_sampler import GPUWatermarkSampler  # noqa: E402
from vllm.v1.worker import gpu_worker, startup_plan  # noqa: E402

from tests.engines.test_vllm import left_to_vllm  # noqa: E402
from tests.engines.vllm_comparison import HAS_DRAFT_SCALE, generate, on  # noqa: E402
from tests.engines.vllm_engines import VOCAB_SIZE, WORKER, worker_of  # noqa: E402
from trt_sampler.integrations.plug_in import UnsupportedEngine  # noqa: E402
from trt_sampler.integrations.vllm import Worker, install, known, scheduler, state  # noqa: E402

SEEDED = ([1, 2], {"seed": 1, "max_tokens": 3, "repetition_penalty": 1.2})
needs_draft_scale = pytest.mark.skipif(not HAS_DRAFT_SCALE, reason="needs vLLM 0.36 or later")


@pytest.fixture
def worker(llm):
    """With vLLM's own samplers."""
    worker_of(llm).uninstall()
    return worker_of(llm)


@pytest.fixture
def as_new(monkeypatch):
    """The plug-in knows only 0.35, and takes the installed release for a later one."""
    monkeypatch.setattr(VLLM, "releases", ("0.35.0",))
    if not VLLM.is_new():
        monkeypatch.setattr(VLLM, "installed_version", lambda: "0.35.1")


@on("plain")
def test_installing_twice_changes_nothing_and_logs_once(worker, mocker):
    info = mocker.spy(scheduler.logger, "info")
    install(worker)
    first = worker.model_runner.sampler
    install(worker)
    assert worker.model_runner.sampler is first is not worker.stock[0]
    assert info.call_count == 1


@pytest.mark.skipif(VLLM.is_new(), reason="try_release lists what is new in such a release")
@on("drafter")
def test_every_name_of_a_supported_release_is_known(worker):
    assert known.survey(worker.model_runner, worker.vllm_config).keys() - VLLM.known(known.NAMES) == set()


@on("plain", "ngram")
def test_a_new_release_runs_with_its_defaults_and_the_log_says_so(llm, as_new, mocker):
    before, info = generate(llm, [SEEDED])[0].token_ids, mocker.spy(scheduler.logger, "info")
    worker_of(llm).reset()
    assert "This release is new to it" in info.call_args.args[0]
    assert generate(llm, [SEEDED])[0].token_ids == before


@needs_draft_scale
@on("drafter")
def test_an_option_that_a_new_release_added_is_refused_by_name(worker, as_new):
    with pytest.raises(UnsupportedEngine, match=r"uses SpeculativeConfig\.draft_temperature_scale, SamplingStates\."):
        install(worker)


@pytest.mark.parametrize("rule", ["standard", "block"])
@on("drafter")
def test_the_self_check_passes_with_draft_logits(worker, rule, monkeypatch):
    monkeypatch.setattr(VLLM, "is_new", lambda: True)
    monkeypatch.setattr(worker.vllm_config.speculative_config, "rejection_sample_method", rule)
    monkeypatch.setattr(worker.stock[1], "use_block_verification", rule == "block")
    install(worker)
    assert worker.model_runner.sampler is not worker.stock[0]


@needs_draft_scale
@on("drafter")
def test_the_self_check_alone_finds_drafts_that_are_verified_at_the_wrong_temperature(worker, monkeypatch):
    monkeypatch.setattr(VLLM, "is_new", lambda: True)
    monkeypatch.setattr(state, "_draft_temperature", lambda states: {})
    with pytest.raises(UnsupportedEngine, match=r"different tokens for .* with the drafts"):
        install(worker)


@on("plain")
def test_the_self_check_finds_a_filter_that_has_changed_its_meaning(worker, as_new, monkeypatch):
    monkeypatch.setattr(type(worker.stock[0].sampling_states), "apply_min_p", lambda *args: None)
    with pytest.raises(UnsupportedEngine, match=r"different kept sets for .*min_p"):
        install(worker)
    assert not worker.model_runner.req_states.req_id_to_index


@on("plain")
def test_a_new_member_of_the_state_is_refused_only_if_it_is_in_use(worker, as_new, monkeypatch):
    monkeypatch.setattr(worker.stock[0], "top_a", torch.tensor([0.0, 0.5]), raising=False)
    with pytest.raises(UnsupportedEngine, match=r"uses Sampler\.top_a, which"):
        install(worker)
    worker.stock[0].top_a.zero_()
    install(worker)


@on("plain")
def test_a_request_that_sets_an_unknown_field_is_refused_by_name(llm, monkeypatch):
    fields = known.NAMES["0.35.0"]["SamplingParams"].replace("min_p", "")
    monkeypatch.setitem(known.NAMES["0.35.0"], "SamplingParams", fields)
    worker_of(llm).reset()
    unknown = ([1], {"max_tokens": 1, "min_p": 0.1})
    failed, beside = generate(llm, [unknown, SEEDED])  # the front end cannot tell what this worker's class does
    assert (failed.finish_reason, beside.finish_reason) == ("error", "length")
    assert "does not know min_p" in failed.stop_reason

    monkeypatch.setattr(llm.llm_engine.vllm_config.parallel_config, "worker_cls", WORKER)
    with pytest.raises(VLLMValidationError, match="does not know min_p"):
        generate(llm, [unknown])


REFUSALS = {
    "has no penalties_state.prompt_bin_mask": lambda patch, w: patch.delattr(
        w.stock[0].penalties_state, "prompt_bin_mask"
    ),
    "get_logprobs_dims takes": lambda patch, w: patch.setattr(type(w.stock[0]), "get_logprobs_dims", lambda a, b: 0),
    "has put a GPUWatermarkSampler": lambda patch, w: patch.setattr(
        w.model_runner, "sampler", object.__new__(GPUWatermarkSampler)
    ),
    "rejection_sample_method='synthetic' is not one of": lambda patch, w: patch.setattr(
        w.vllm_config.speculative_config, "rejection_sample_method", "synthetic"
    ),
    "use_fp64_gumbel": lambda patch, w: patch.setattr(w.stock[0], "use_fp64_gumbel", True),
    "name trt_sampler in VLLM_PLUGINS": lambda patch, w: patch.delattr(Scheduler, "ends_failed_requests"),
    "scheduler_cls=object does not extend": lambda patch, w: patch.setattr(
        w.vllm_config.scheduler_config, "scheduler_cls", object
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
@on("ngram")
def test_a_set_up_that_cannot_be_served_is_refused_with_its_cause(worker, message, monkeypatch):
    REFUSALS[message](monkeypatch, worker)
    with pytest.raises(UnsupportedEngine, match=f"{message}.* leave out --worker-cls"):
        install(worker)


def test_an_old_flashinfer_stops_the_worker_before_the_weights_and_vllms_pin_is_advised(mocker):
    mocker.patch("flashinfer.__version__", "0.6.3")
    with pytest.raises(ImportError, match=r'0\.6\.4.*that vLLM requires: pip install "flashinfer-python==') as caught:
        object.__new__(Worker).load_model()
    assert "--upgrade" not in str(caught.value)


@on("ngram")
def test_the_warm_up_runs_the_fallbacks_kernels_and_takes_its_memory(llm, mocker):
    worker = worker_of(llm)
    worker.reinstall("processed_logprobs")
    launch, allocate = mocker.spy(KernelInterface, "__getitem__"), mocker.spy(torch, "empty")
    runner = worker.model_runner
    with worker.ours[0].rehearsing():
        with mock.patch.object(type(current_platform), "is_cpu", return_value=False):  # or the profile is cut short
            runner._dummy_sampler_run(torch.zeros(8, 64, device=runner.device))
        assert (8 * 4, VOCAB_SIZE) in [call.args for call in allocate.call_args_list]  # 8 requests with 3 drafts each
        gpu_worker.warmup_kernels(runner, worker.execute_model, worker.sample_tokens)
    warm = {call.args[0] for call in launch.call_args_list}

    launch.reset_mock()
    generate(llm, [request for request in left_to_vllm() if "thinking_token_budget" not in request[1]])
    launched = {call.args[0] for call in launch.call_args_list}
    assert {kernel.fn.__name__ for kernel in launched - warm} == set()
    assert "_penalties_kernel" in {kernel.fn.__name__ for kernel in launched}


@on("plain")
def test_a_start_up_plan_of_vllms_own_worker_is_not_ours(worker, mocker):
    mocker.patch.object(startup_plan, "compute_plan_fingerprint", return_value="stock")
    worker.determine_available_memory = lambda: startup_plan.compute_plan_fingerprint()
    install(worker)
    assert worker.determine_available_memory().startswith("stock-trt_sampler")
    assert startup_plan.compute_plan_fingerprint() == "stock"
