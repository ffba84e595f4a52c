// The fused kernel with drafts, processed rows and given tokens, and for proposing and nominating.
#define TRT_SAMPLER_VARIANT kGeneral
#include "kernels/fused.cuh"

namespace trt_sampler {

__global__ __launch_bounds__(kThreads, 2) void general_kernel(const __grid_constant__ Launch launch) {
  sample_row(launch);
}

template <>
const void* kernel_of<kVariant>() {
  return reinterpret_cast<const void*>(general_kernel);
}

}  // namespace trt_sampler
