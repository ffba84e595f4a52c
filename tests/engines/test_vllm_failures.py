"""A request that cannot be served ends with an error, and alone."""

import pytest
import torch

from tests.support import require_engine
from trt_sampler.integrations.plug_in import VLLM

require_engine(VLLM)

from vllm.v1.engine.input_processor import InputProcessor  # noqa: E402

from tests.engines.vllm_comparison import generate, on, results_of  # noqa: E402
from tests.engines.vllm_engines import SMALL, VOCAB_SIZE, running, worker_of  # noqa: E402
from trt_sampler.integrations.vllm import scheduler  # noqa: E402

GOOD = ([1, 2, 3], {"seed": 7, "max_tokens": 5, "logprobs": 2, "ignore_eos": True})
RUNS_OUT = {"allowed_token_ids": [5, 6], "extra_args": {"no_repeat_ngram_size": 1}}  # of tokens, after two


@on("plain", "ngram")
def test_a_bad_row_ends_its_request_with_an_error_that_the_log_names_and_harms_no_other(llm, mocker):
    cases = [
        ({"extra_args": {"set": (VOCAB_SIZE, torch.nan)}, "prompt_logprobs": 1}, 0, "NaN"),
        ({"extra_args": {"set": (VOCAB_SIZE, -torch.inf)}, "max_tokens": 1}, 0, "nothing is left"),
        (RUNS_OUT, 2, "nothing is left"),
    ]
    logged = mocker.spy(scheduler.logger, "error")
    (alone,) = generate(llm, [GOOD])
    *failed, beside = results_of(llm, [*(([1, 1], {"logprobs": 2} | case[0]) for case in cases), GOOD])

    assert (beside.outputs[0].token_ids, beside.outputs[0].finish_reason) == (alone.token_ids, "length")
    lines = [call.args[0] % call.args[1:] for call in logged.call_args_list]
    assert len(lines) == len(cases)
    for result, (_, length, cause) in zip(failed, cases, strict=True):
        (output,) = result.outputs
        assert (output.finish_reason, len(output.token_ids), len(output.logprobs)) == ("error", length, length)
        assert cause in output.stop_reason
        assert any(f"failed request {result.request_id}-" in line and cause in line for line in lines)


@on("plain")
def test_a_request_that_ends_just_before_a_bad_row_has_not_failed(llm):
    """Async scheduling has already run the step after its last."""
    (output,) = generate(llm, [([1], RUNS_OUT | {"logit_bias": {5: 50}, "stop_token_ids": [6]})])
    assert (output.token_ids, output.finish_reason) == ([5, 6], "stop")


@on("plain")
def test_nans_from_the_model_fail_the_request_and_are_still_counted_for_vllm(llm, mocker):
    worker = worker_of(llm)
    worker.table = torch.zeros(2, VOCAB_SIZE)
    worker.table[1, 5:8] = torch.nan
    worker.ours[0].compute_nans = True
    sample = mocker.spy(worker.model_runner, "sample")
    (output,) = generate(llm, [([1], {"max_tokens": 1})])
    assert (output.finish_reason, sample.spy_return[0].num_nans.tolist()) == ("error", [3])


@on("plain")
def test_extra_settings_that_no_front_end_has_checked_fail_their_request(llm, mocker):
    mocker.patch.object(InputProcessor, "process_inputs", InputProcessor.process_inputs.__wrapped__)
    (alone,) = generate(llm, [GOOD])
    bad, beside = generate(llm, [([1] * 40, {"extra_args": {"typical_p": 2}, "ignore_eos": True}), GOOD])
    assert (bad.finish_reason, list(bad.token_ids), beside.token_ids) == ("error", [], alone.token_ids)
    assert "typical_p must be in" in bad.stop_reason


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")
def test_two_ranks_that_share_out_the_batch_agree_on_tokens_and_failures(toy_model):
    options = {"worker_cls": "tests.engines.vllm_comparison.RecordingWorker", "enable_batch_sharded_sampling": True}
    with running(toy_model, **SMALL, **options, tensor_parallel_size=2) as llm:
        outputs = generate(llm, [([1], RUNS_OUT)] * 2 + [([1, 2], {"max_tokens": 6, "ignore_eos": True})] * 2)
        first, second = llm.collective_rpc("last_tokens", args=(6,))
        assert all(llm.collective_rpc("is_sharded"))
    assert [(each.finish_reason, len(each.token_ids)) for each in outputs] == [("error", 2)] * 2 + [("length", 6)] * 2
    assert first == second
    assert outputs[2].token_ids != outputs[3].token_ids
