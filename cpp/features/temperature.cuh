// The temperature. A row without it is greedy.
#pragma once

#include "features/feature.cuh"

namespace trt_sampler {

struct Temperature {
#define FIELDS(X) X(float, temperature)
  TRT_SAMPLER_FIELDS(FIELDS)
#undef FIELDS

  DEVICE Use settle(int) {
    row().is_cold = !(temperature >= kColdest);
    temperature = row().is_cold ? 1 : fminf(temperature, kHottest);
    return row().is_cold ? kGreedy : kOn;
  }
};
TRT_SAMPLER_FEATURE(Temperature, "temperature", Trait::kWarps | Trait::kFast | Trait::kFromColumns);

}  // namespace trt_sampler
