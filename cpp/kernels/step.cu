// The fused kernel for a step that has one row for each slot.
#define TRT_SAMPLER_VARIANT kStep
#include "kernels/fused.cuh"

namespace trt_sampler {

__global__ __launch_bounds__(kThreads, 2) void step_kernel(const __grid_constant__ Launch launch) {
  sample_row(launch);
}

template <>
const void* kernel_of<kVariant>() {
  return reinterpret_cast<const void*>(step_kernel);
}

}  // namespace trt_sampler
