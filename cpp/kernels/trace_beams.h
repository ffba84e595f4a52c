#pragma once

#include <cuda_runtime.h>

#include "abi/launch.h"

namespace trt_sampler {

cudaError_t launch_trace_beams(const Launch& launch, int* indirection, int beams, int width, cudaStream_t stream);

}  // namespace trt_sampler
