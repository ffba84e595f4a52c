// A bias for a few tokens, whose ids are distinct.
#pragma once

#include "features/feature.cuh"

namespace trt_sampler {

struct LogitBias {
#define FIELDS(X) X(List<int>, bias_ids) X(List<float>, biases) X(int, num_biases)
  TRT_SAMPLER_FIELDS(FIELDS)
#undef FIELDS

  DEVICE Use settle(int) const { return num_biases > 0 ? kOn : kOff; }

  // Calls visit(id, bias) for this thread's share of them.
  template <class Visit>
  DEVICE void for_own(Visit visit) const {
#pragma unroll 1
    for (int index = threadIdx.x; index < num_biases; index += kThreads)
      visit(__ldg(items(bias_ids) + index), __ldg(items(biases) + index));
  }

  template <class Touch>
  DEVICE void mark(Touch touch) const {
    for_own([&](int id, float) { touch(id, kBiased); });
  }
};
TRT_SAMPLER_FEATURE(LogitBias, "logit_bias", Trait::kEdits | Trait::kChangesValues | Trait::kFromColumns);

}  // namespace trt_sampler
