// Until the sequence is long enough, bans what would end it: the record's stops, and a list of ids. If it `yields`,
// it is lifted where it alone leaves nothing to draw: see finish/lead.cuh.
#pragma once

#include "features/feature.cuh"

namespace trt_sampler {

struct MinTokens {
#define FIELDS(X) X(List<int>, early_ids) X(int, num_early_ids) X(int, min_length) X(int, yields)
  TRT_SAMPLER_FIELDS(FIELDS)
#undef FIELDS

  DEVICE Use settle(int) const { return num_early_ids > 0 ? kOn : kOff; }
  DEVICE bool has_expired(int position) const { return position >= min_length; }

  template <class Touch>
  DEVICE void mark(Touch touch) const {
#pragma unroll 1
    for (int index = threadIdx.x; index < row().header.num_stops; index += kThreads) {
      const Stop stop = stop_at(index);
      if (is_due(stop)) touch(stop.last, kBanned);
    }
#pragma unroll 1
    for (int index = threadIdx.x; index < num_early_ids; index += kThreads)
      touch(__ldg(items(early_ids) + index), kBanned);
  }
};
TRT_SAMPLER_FEATURE(MinTokens, "min_tokens", kBan | Trait::kExpires | Trait::kFromColumns);

}  // namespace trt_sampler
