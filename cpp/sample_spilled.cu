// The fused kernel for a vocabulary whose tables do not fit shared memory.
#define TRT_SAMPLER_TABLES_SPILL true
#include "kernel.cuh"

const void* trt_sampler::kernel_with_spilled_tables() { return reinterpret_cast<const void*>(sample_kernel); }
