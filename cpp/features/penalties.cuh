// The repetition, frequency and presence penalties, counted from the slot's tokens in each step.
#pragma once

#include "features/feature.cuh"

namespace trt_sampler {

// Each operation rounds by itself, as the reference's do.
DEVICE float penalized(float value, u32 tally, float repetition, float frequency, float presence) {
  if (tally & (kSeen | kCountMask)) value = value > 0 ? __fdiv_rn(value, repetition) : __fmul_rn(value, repetition);
  return tally & kCountMask ? __fsub_rn(value, __fmul_rn(tally & kCountMask, frequency)) - presence : value;
}

struct Penalties {
  // clang-format off
#define FIELDS(X) \
  X(float, repetition_penalty) X(float, frequency_penalty) X(float, presence_penalty) X(int, repetition_from) \
  X(int, count_from) X(int, penalty_window) X(int, counted)
  // clang-format on
  TRT_SAMPLER_FIELDS(FIELDS)
#undef FIELDS

  template <class Touch>
  DEVICE void mark(Touch touch) const {
    const int* tokens = items(row().header.tokens);
    const int end = row().header.length, counted = count_from, start = window_start(penalty_window);
#pragma unroll 1
    for (int first = max(repetition_from, start) + threadIdx.x; first < end; first += kBatch * kThreads) {
      int ids[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) ids[i] = first + i * kThreads < end ? __ldg(tokens + first + i * kThreads) : -1;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) touch(ids[i], first + i * kThreads >= counted ? kCounted : kSeen);
    }
    if (UNLIKELY(threadIdx.x < depth()) && end + int(threadIdx.x) >= start) touch(row().path[threadIdx.x], kCounted);
  }

  DEVICE float penalize(u32, float value, u32 tally) const {
    return penalized(value, tally, repetition_penalty, frequency_penalty, presence_penalty);
  }
};
TRT_SAMPLER_FEATURE(Penalties, "penalties", kPenalty | Trait::kInEngines);

}  // namespace trt_sampler
