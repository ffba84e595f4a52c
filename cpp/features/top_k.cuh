// Keeps the best k tokens. select/top.cuh finds them.
#pragma once

#include "features/feature.cuh"

namespace trt_sampler {

struct TopK {
#define FIELDS(X) X(int, top_k)
  TRT_SAMPLER_FIELDS(FIELDS)
#undef FIELDS

  DEVICE Use settle(int vocab_size) const {
    return top_k == 1 ? kGreedy : top_k > 0 && top_k < vocab_size ? kOn : kOff;
  }
};
TRT_SAMPLER_FEATURE(TopK, "top_k", kFilter | Trait::kSuitsShards | Trait::kFast | Trait::kFromColumns);

// The row's k, or 0.
DEVICE int top_k() { return has<TopK>() ? parameters<TopK>().top_k : 0; }

}  // namespace trt_sampler
