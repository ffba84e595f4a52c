// Bans each token that would repeat an n-gram of the prompt and output.
#pragma once

#include "features/feature.cuh"

namespace trt_sampler {

struct Ngram {
#define FIELDS(X) X(int, ngram) X(int, ngram_window)
  TRT_SAMPLER_FIELDS(FIELDS)
#undef FIELDS

  template <class Touch>
  DEVICE void mark(Touch touch) const {
    for_each_repeat({window_start(ngram_window), row().position, ngram - 1}, [=](int id, int) { touch(id, kBanned); });
  }
};
TRT_SAMPLER_FEATURE(Ngram, "ngram", kBan | Trait::kInEngines);

}  // namespace trt_sampler
