// Keeps the tokens with a probability of epsilon or more, and the best one's ties.
#pragma once

#include "features/feature.cuh"

namespace trt_sampler {

struct EpsilonCutoff {
#define FIELDS(X) X(float, epsilon_cutoff)
  TRT_SAMPLER_FIELDS(FIELDS)
#undef FIELDS

  DEVICE Use settle(int) const { return epsilon_cutoff > 0 ? kOn : kOff; }

  template <class Set>
  DEVICE void refine(Set set) const {
    set.keep_from(logf(epsilon_cutoff));
  }
};
TRT_SAMPLER_FEATURE(EpsilonCutoff, "epsilon_cutoff", kLateFilter);

}  // namespace trt_sampler
