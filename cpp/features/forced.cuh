// Forces the first tokens of the output. A forced row has one edit, which is all that is left of it.
#pragma once

#include "features/feature.cuh"

namespace trt_sampler {

DEVICE void force(int token);

struct Forced {
#define FIELDS(X) X(List<int>, forced_ids) X(int, num_forced)
  TRT_SAMPLER_FIELDS(FIELDS)
#undef FIELDS

  DEVICE bool has_expired(int position) const { return u32(position - row().header.prompt_length) >= num_forced; }
  DEVICE void prepare() const { force(items(forced_ids)[row().position - row().header.prompt_length]); }

  template <class Touch>
  DEVICE void mark(Touch touch) const {
    if (threadIdx.x == 0) touch(row().forced, kAllowed);
  }

  DEVICE float penalize(u32, float, u32) const { return 0; }
};
TRT_SAMPLER_FEATURE(Forced, "forced",
                    kBan | Trait::kPenalizes | Trait::kExpires | Trait::kPrepares | Trait::kInEngines);

}  // namespace trt_sampler
