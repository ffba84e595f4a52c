// What a request wants to know about each draw. finish/scores.cuh works it out.
#pragma once

#include "features/feature.cuh"

namespace trt_sampler {

struct Scores {
#define FIELDS(X) X(List<int>, named_ids) X(int, num_named) X(int, num_top) X(int, score_flags)
  TRT_SAMPLER_FIELDS(FIELDS)
#undef FIELDS

  DEVICE Use settle(int) const { return score_flags ? kOn : kOff; }
};
TRT_SAMPLER_FEATURE(Scores, "scores", Trait::kFromColumns);

}  // namespace trt_sampler
