// Keeps the logits within n standard deviations of the best.
#pragma once

#include "features/feature.cuh"

namespace trt_sampler {

struct TopNSigma {
#define FIELDS(X) X(float, top_n_sigma)
  TRT_SAMPLER_FIELDS(FIELDS)
#undef FIELDS

  DEVICE Use settle(int) const { return top_n_sigma >= 0 ? kOn : kOff; }

  // Turns n into a distance, which floor() needs.
  DEVICE void scale(float deviation) { top_n_sigma = deviation > 0 ? top_n_sigma * deviation : 0; }
  DEVICE Key floor(float top) const { return floor_at(ordered(__fsub_ru(top, top_n_sigma))); }
};
TRT_SAMPLER_FEATURE(TopNSigma, "top_n_sigma", kFilter | Trait::kRaisesFloor | Trait::kFromColumns);

}  // namespace trt_sampler
