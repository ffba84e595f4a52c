"""SGLang's configuration, plug-in loader and requests inside the test's own process, with no model.

Importing this skips the importing test module where SGLang is not installed.
"""

import contextlib
import json
from array import array
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.engines.wheels import add_plug_in
from tests.support import require_engine
from trt_sampler.integrations.plug_in import SGLANG

require_engine(SGLANG)

from sglang.srt import runtime_context  # noqa: E402
from sglang.srt.distributed import parallel_state  # noqa: E402
from sglang.srt.layers.sampler import Sampler  # noqa: E402
from sglang.srt.managers.req import Req  # noqa: E402
from sglang.srt.plugins import load_plugins  # noqa: E402
from sglang.srt.sampling.sampling_params import SamplingParams  # noqa: E402
from sglang.srt.sampling.sampling_params_pool import SamplingParamsPool  # noqa: E402
from sglang.srt.sampling.sampling_pipeline import SamplingPipeline  # noqa: E402
from sglang.srt.server_args import ServerArgs  # noqa: E402
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm  # noqa: E402

VOCAB = 3001
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}


@contextlib.contextmanager
def scheduler_process(folder):
    """Gives a function that starts up as a scheduler does, up to its process groups, with these server arguments."""
    (folder / "config.json").write_text(json.dumps(CONFIG))
    add_plug_in(folder)

    def start(device="cpu", **arguments):
        arguments = {
            "sampling_backend": "trt_sampler",
            "attention_backend": "triton" if device == "cuda" else "torch_native",
            "grammar_backend": "none",
            **arguments,
        }
        server_args = ServerArgs(model_path=str(folder), skip_tokenizer_init=True, device=device, **arguments)
        ranks = runtime_context.SpawnRanks(world_rank=0, gpu_id=0)
        runtime_context.publish(server_args, role="scheduler", ranks=ranks)
        if not torch.distributed.is_initialized():
            parallel_state.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
            parallel_state.initialize_model_parallel()

    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        load_plugins()
        try:
            yield start
        finally:
            parallel_state.destroy_model_parallel()
            parallel_state.destroy_distributed_environment()
            runtime_context.reset_context()


def installed():
    """Installs the plug-in in a stand-in for a scheduler that has no drafter.

    Gives SGLang's pipeline as `theirs`, the plug-in's as `ours`, their `pool`, and the `line` for the log.
    """
    from trt_sampler.integrations.sglang.install import install

    pool = SamplingParamsPool(128, VOCAB, runtime_context.get_device().device)
    theirs = SamplingPipeline(sampler=Sampler(), watermark=None)
    scheduler = mock.Mock()
    scheduler.spec_algorithm = SpeculativeAlgorithm.from_string(runtime_context.get_spec().speculative_algorithm)
    scheduler.tp_worker.random_seed = runtime_context.get_device().random_seed
    runner = SimpleNamespace(sampler=theirs.sampler, sampling_pipeline=theirs, sampling_params_pool=pool)
    scheduler.tp_worker.model_runner = runner
    _, line = install(scheduler)
    return SimpleNamespace(theirs=theirs, ours=runner.sampling_pipeline, pool=pool, line=line)


def make_request(mask=None, top=0, named=None, output=(), logprobs=True, **settings):
    """mask: None, or which logprobs come with its kept set, "selected" or "support"."""
    params = SamplingParams(**settings)
    params.verify(VOCAB)
    masks = {"return_sampling_mask": True, "sampling_logprobs_mode": mask} if mask else {}
    request = Req("", "", array("q", [1]), params, logprobs, top, token_ids_logprob=named, **masks)
    request.tokenizer = SimpleNamespace(additional_stop_token_ids=None, eos_token_id=None)
    request.output_ids.extend(output)
    return request
