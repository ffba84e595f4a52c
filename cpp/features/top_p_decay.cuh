// Lowers top-p with each token since the last reset id.
#pragma once

#include "features/top_p.cuh"

namespace trt_sampler {

struct TopPDecay {
#define FIELDS(X) X(List<int>, reset_ids) X(int, num_reset_ids) X(float, top_p_decay) X(float, top_p_min)
  TRT_SAMPLER_FIELDS(FIELDS)
#undef FIELDS

  // Replaces the row's top-p by its value at this position. The whole block calls it.
  DEVICE void apply() const {
    const int first = row().header.prompt_length;
    u32 since = first;
#pragma unroll 1
    for (int position = row().position - 1 - threadIdx.x; num_reset_ids && position >= first; position -= kThreads) {
      if (!resets(token_at(position))) continue;
      since = position + 1;
      break;
    }
    since = block_reduce<Max>(since);
    if (threadIdx.x == 0) {
      float& top_p = parameters<TopP>().top_p;
      top_p = fmaxf(top_p * powf(top_p_decay, row().position - since), top_p_min);
      if (top_p >= 1) row().header.flags &= ~kFlag<TopP>;
    }
    __syncthreads();
  }

 private:
  // The ids are sorted.
  DEVICE bool resets(int token) const {
    const int* ids = items(reset_ids);
#pragma unroll 1
    for (int count = num_reset_ids; count > 1; count -= count / 2)
      ids += __ldg(ids + count / 2) <= token ? count / 2 : 0;
    return __ldg(ids) == token;
  }
};
TRT_SAMPLER_FEATURE(TopPDecay, "top_p_decay", kFilter | Trait::kSuitsShards);

}  // namespace trt_sampler
