// Marks a request that has logits processors. The caller runs them, and a row without their result fails.
#pragma once

#include "features/feature.cuh"

namespace trt_sampler {

struct Processors {};
TRT_SAMPLER_FEATURE(Processors, "processors", 0);

}  // namespace trt_sampler
