#pragma once

#include <cuda_runtime.h>

#include "abi/launch.h"

namespace trt_sampler {

// For `count` slots that have penalties: those in `slots`, or `first_slot` if that is null.
cudaError_t launch_count_tokens(const Launch& launch, const i64* slots, int first_slot, int count, cudaStream_t stream);

}  // namespace trt_sampler
