"""Starts vLLM without its compiled kernels, for the tests and the benchmark."""

import gc
import os
import sys
from contextlib import contextmanager
from unittest import mock

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

WORKER = "trt_sampler.integrations.vllm.Worker"
_OPS = ("rms_norm", "fused_add_rms_norm", "rotary_embedding", "rotary_embedding_query_only")
_IN_TORCH = {"ir_op_priority": {op: ["native"] for op in _OPS}}  # a CPU's default, and names that releases change
WITHOUT_KERNELS = {
    "attention_backend": "TRITON_ATTN",
    "kernel_config": {"enable_jit_warmup": False} | (_IN_TORCH if torch.cuda.is_available() else {}),
    "enable_prefix_caching": False,
    "disable_log_stats": True,
    "gpu_memory_utilization": 0.05,  # it need only be free: the cache's size is given
}
SMALL = {
    "enforce_eager": True,
    "dtype": "float32",
    "max_model_len": 64,
    "max_num_seqs": 8,
    "block_size": 16,
    "kv_cache_memory_bytes": 2**24,
    "compilation_config": {"mode": 0, "custom_ops": ["none"]},
}
EVERY_STATE = SMALL | {
    "enable_trace_replay": True,
    "reasoning_config": {"reasoning_start_str": "<think>", "reasoning_end_str": "</think>"},
}
VOCAB_SIZE = 2100  # more than the kernel sorts
END, THINK, STOP_THINKING = 256, 257, 258


def save_toy_model(folder):
    """A Llama of one layer, to be loaded with random weights. Its first 256 tokens are the bytes."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "</s>", "<think>", "</think>"]
    pieces += [f"@{number}" for number in range(len(pieces), VOCAB_SIZE)]
    backend = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_tokens(pieces[THINK : STOP_THINKING + 1])
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(folder)
    transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=VOCAB_SIZE,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        bos_token_id=None,
        eos_token_id=END,
    ).save_pretrained(folder)
    return str(folder)


def drafter(model, **options):
    """A `speculative_config` whose drafts come with logits."""
    return {
        "method": "draft_model",
        "model": model,
        "num_speculative_tokens": 2,
        "draft_sample_method": "probabilistic",
    } | options


@contextmanager
def running(model, **options):
    """An `LLM` whose scheduler is in this process, as is its worker unless there are several."""
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory
    from vllm.v1.worker import gpu_worker

    # A drafter imports the compiler's passes, which name compiled kernels. Nothing is compiled here.
    sys.modules.setdefault("vllm.compilation.passes.pass_manager", mock.Mock())
    threads = torch.get_num_threads()
    with (
        mock.patch.dict(os.environ, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_WORKER_MULTIPROC_METHOD="spawn"),
        mock.patch.object(gpu_worker, "kernel_warmup"),  # it builds kernels for other attention backends
        mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda call: call()),  # 12 s a model class
        mock.patch.object(gc, "collect", gc.collect if torch.cuda.is_available() else mock.Mock()),  # 10 s an engine
    ):
        llm = None
        try:
            llm = LLM(model, **{"worker_cls": WORKER, "load_format": "dummy", **WITHOUT_KERNELS, **options})
            yield llm
        finally:
            if llm is not None:
                llm.llm_engine.engine_core.shutdown()
            cleanup_dist_env_and_memory()
            gc.collect()
            torch.set_num_threads(threads)


def worker_of(llm):
    return llm.llm_engine.model_executor.driver_worker.worker
