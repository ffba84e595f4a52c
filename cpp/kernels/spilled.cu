// The fused kernel for a vocabulary whose tables do not fit shared memory. It keeps them in the workspace.
#define TRT_SAMPLER_VARIANT kSpilled
#include "kernels/fused.cuh"

namespace trt_sampler {

__global__ __launch_bounds__(kThreads, 2) void spilled_kernel(const __grid_constant__ Launch launch,
                                                              const __grid_constant__ Columns columns) {
  sample_row(launch, &columns);
}

template <>
const void* kernel_of<kVariant>() {
  return reinterpret_cast<const void*>(spilled_kernel);
}

}  // namespace trt_sampler
