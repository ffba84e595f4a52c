// The fused kernel, with its tables in shared memory.
#include "kernel.cuh"

const void* trt_sampler::kernel_with_shared_tables() { return reinterpret_cast<const void*>(sample_kernel); }
