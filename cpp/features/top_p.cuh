// Keeps the fewest best tokens whose share of the mass reaches p. select/kept.cuh and select/nucleus.cuh find them.
#pragma once

#include "features/feature.cuh"

namespace trt_sampler {

struct TopP {
#define FIELDS(X) X(float, top_p)
  TRT_SAMPLER_FIELDS(FIELDS)
#undef FIELDS

  DEVICE Use settle(int) const { return !(top_p > 0) ? kGreedy : top_p < 1 ? kOn : kOff; }

  // A token is kept if the mass ahead of it is less than this.
  DEVICE Mass target(Mass total) const { return share_of(total, top_p); }
};
TRT_SAMPLER_FEATURE(TopP, "top_p", kFilter | Trait::kSuitsShards | Trait::kFast | Trait::kFromColumns);

}  // namespace trt_sampler
