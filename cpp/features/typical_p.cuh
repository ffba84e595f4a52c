// Keeps the fewest tokens of mass p whose surprise is nearest to the entropy, and their ties.
#pragma once

#include "features/feature.cuh"

namespace trt_sampler {

struct TypicalP {
#define FIELDS(X) X(float, typical_p)
  TRT_SAMPLER_FIELDS(FIELDS)
#undef FIELDS

  DEVICE Use settle(int) const { return typical_p < 1 ? kOn : kOff; }

  template <class Set>
  DEVICE void refine(Set set) const {
    set.keep_nearest(-set.entropy(), typical_p);
  }
};
TRT_SAMPLER_FEATURE(TypicalP, "typical_p", kLateFilter | Trait::kNeedsEntropy);

}  // namespace trt_sampler
