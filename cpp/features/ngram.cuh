// Bans each token that would repeat an n-gram of the prompt and output.
#pragma once

#include "features/feature.cuh"

namespace trt_sampler {

struct Ngram {
#define FIELDS(X) X(int, ngram)
  TRT_SAMPLER_FIELDS(FIELDS)
#undef FIELDS

  template <class Touch>
  DEVICE void mark(Touch touch) const {
#pragma unroll 1
    for (int position = ngram - 1 + threadIdx.x; position < row().position; position += kThreads)
      if (repeats_at(position)) touch(token_at(position), kBanned);
  }

 private:
  DEVICE bool repeats_at(int position) const {
#pragma unroll 1
    for (int back = 1; back < ngram; ++back)
      if (token_at(position - back) != token_at(row().position - back)) return false;
    return true;
  }
};
TRT_SAMPLER_FEATURE(Ngram, "ngram", kBan);

}  // namespace trt_sampler
