// The fused kernel for rows whose settings lie in the caller's tensors.
#define TRT_SAMPLER_VARIANT kStateless
#include "kernels/fused.cuh"

namespace trt_sampler {

__global__ __launch_bounds__(kThreads, 2) void stateless_kernel(const __grid_constant__ Launch launch,
                                                                const __grid_constant__ Columns columns) {
  sample_row(launch, &columns);
}

template <>
const void* kernel_of<kVariant>() {
  return reinterpret_cast<const void*>(stateless_kernel);
}

}  // namespace trt_sampler
