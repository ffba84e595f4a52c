# Options for a small vLLM server that uses none of vLLM's compiled kernels. See docs/vllm.md.
dtype: float32
enforce-eager: true
attention-backend: TRITON_ATTN
max-model-len: 64
max-num-seqs: 8
block-size: 16
kv-cache-memory-bytes: 16777216
gpu-memory-utilization: 0.05
compilation-config: '{"mode": 0, "custom_ops": ["none"]}'
kernel-config: '{"enable_jit_warmup": false}'
