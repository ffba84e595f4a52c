"""A vLLM plug-in that lets its GPU worker run on a CPU. As a plug-in it reaches each of vLLM's processes."""

import dataclasses
from types import SimpleNamespace

import torch


def install():
    import triton.language as tl
    import vllm.v1.worker.cpu.shm  # noqa: F401  vLLM's own stand-ins for streams, events and mapped memory
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
    from vllm.platforms.cpu import CpuPlatform
    from vllm.triton_utils import tldevice
    from vllm.v1.attention.backends import triton_attn
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.sample.ops import topk_topp_sampler
    from vllm.v1.worker import gpu_worker

    def init_device(self):
        self.device = torch.device("cpu")
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        gpu_worker.set_random_seed(self.model_config.seed)
        self._init_workspace_and_model_runner()

    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    topk_topp_sampler.HAS_TRITON = False  # the interpreter cannot run that kernel, and vLLM has a torch version
    topk_topp_sampler.apply_top_k_top_p_cpu = lambda logits, k, p, *_, **__: (  # a compiled op, from 0.36 on
        topk_topp_sampler.apply_top_k_top_p_pytorch(logits, k, p)
    )
    gpu_worker.Worker.init_device = init_device
    gpu_worker.Worker.determine_available_memory = lambda self: self.cache_config.kv_cache_memory_bytes
    gpu_worker.kernel_warmup = lambda worker: None
    CpuPlatform.get_attn_backend_cls = lambda *args, **kwargs: AttentionBackendEnum.TRITON_ATTN.get_path()
    triton_attn.unified_attention = _attend  # interpreted, these two take seconds a token
    triton_attn.triton_reshape_and_cache_flash = _remember

    # The interpreter has no libdevice, and gives a comparison the type of what was compared.
    tldevice.isnan, tldevice.log1p = lambda values: values != values, lambda values: tl.log(1 + values)
    operate = InterpreterBuilder.binary_op

    def binary_op(*args):
        result = operate(*args)
        return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    InterpreterBuilder.binary_op = binary_op
    _quicken_interpreter()


def _quicken_interpreter():
    """Most of its time goes to patching Triton's language anew for each call, and to checks for integer overflow."""
    import triton.language as tl
    from triton.runtime import interpreter

    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter._patch_lang = lambda kernel: interpreter._LangPatchScope()
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _attend(*, q, k, v, out, cu_seqlens_q, seqused_k, block_table, softmax_scale, **_):
    bounds = cu_seqlens_q.tolist()
    for start, end, length, blocks in zip(bounds, bounds[1:], seqused_k.tolist(), block_table, strict=False):
        keys, values = (cache[blocks].flatten(0, 1)[:length].transpose(0, 1) for cache in (k, v))
        visible = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        out[start:end] = torch.nn.functional.scaled_dot_product_attention(
            q[start:end].transpose(0, 1), keys, values, visible, scale=softmax_scale, enable_gqa=True
        ).transpose(0, 1)


def _remember(keys, values, key_cache, value_cache, places, *_):
    real = (places >= 0).nonzero()[:, 0]
    block_size = key_cache.shape[1]
    where = places[real] // block_size, places[real] % block_size
    key_cache[where], value_cache[where] = keys[real], values[real]
