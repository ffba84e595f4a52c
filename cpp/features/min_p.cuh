// Keeps the tokens that are at least `min_p` times as likely as the best.
#pragma once

#include "features/feature.cuh"

namespace trt_sampler {

struct MinP {
#define FIELDS(X) X(float, min_p)
  TRT_SAMPLER_FIELDS(FIELDS)
#undef FIELDS

  DEVICE Use settle(int) const { return !(min_p < 1) ? kGreedy : min_p > 0 ? kOn : kOff; }

  // Rounding up makes `logit >= floor` the exact comparison.
  DEVICE Key floor(float top) const {
    return floor_at(ordered(__fadd_ru(top, row().filter_temperature * logf(min_p))));
  }
};
TRT_SAMPLER_FEATURE(MinP, "min_p",
                    kFilter | Trait::kRaisesFloor | Trait::kSuitsShards | Trait::kFast | Trait::kFromColumns);

}  // namespace trt_sampler
