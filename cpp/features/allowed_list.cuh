// The tokens that a request allows, as an engine's list of ids. Each becomes an edit, and all others are banned.
#pragma once

#include "features/feature.cuh"

namespace trt_sampler {

struct AllowedList {
#define FIELDS(X) X(List<int>, allowed_ids) X(int, num_allowed)
  TRT_SAMPLER_FIELDS(FIELDS)
#undef FIELDS

  DEVICE Use settle(int) const { return num_allowed > 0 ? kOn : kOff; }

  template <class Touch>
  DEVICE void mark(Touch touch) const {
#pragma unroll 1
    for (int index = threadIdx.x; index < num_allowed; index += kThreads)
      touch(__ldg(items(allowed_ids) + index), kAllowed);
  }

  DEVICE float penalize(u32, float value, u32 tally) const { return tally & kAllowed ? value : -INFINITY; }
};
TRT_SAMPLER_FEATURE(AllowedList, "allowed_list", kBan | Trait::kPenalizes | Trait::kFromColumns | Trait::kColumnsOnly);

}  // namespace trt_sampler
