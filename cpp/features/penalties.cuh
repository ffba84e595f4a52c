// The repetition, frequency and presence penalties, as edits that a walk over the slot's tokens finds.
//
// The walk is for beams, and for short histories under a sum over the whole row. For other rows the plan switches to
// features/count_penalties.cuh, on the slot's table of counts.
#pragma once

#include "features/feature.cuh"
#include "row/counts.cuh"

namespace trt_sampler {

// Each operation rounds by itself, as the reference's do.
template <class Divide>
DEVICE float penalized(float value, u32 tally, float repetition, float frequency, float presence, Divide divide) {
  if (tally & (kSeen | kCountMask)) value = value > 0 ? divide(value) : __fmul_rn(value, repetition);
  return tally & kCountMask ? __fsub_rn(value, __fmul_rn(tally & kCountMask, frequency)) - presence : value;
}

DEVICE float penalized(float value, u32 tally, float repetition, float frequency, float presence) {
  return penalized(value, tally, repetition, frequency, presence,
                   [=](float above) { return __fdiv_rn(above, repetition); });
}

// The steps of __fdiv_rn() without its branch, for many values and one divisor. Both must be moderate.
struct Divider {
  float divisor, inverse;

  static DEVICE bool is_moderate(float value) { return (value > 0x1p-40f) & (value < 0x1p40f); }
  static DEVICE Divider by(float divisor) {
    const float rough = __fdividef(1, divisor);
    return {divisor, fmaf(rough, fmaf(-divisor, rough, 1), rough)};
  }
  DEVICE float operator()(float value) const {
    const float rough = __fmul_rn(inverse, value);
    return fmaf(inverse, fmaf(-divisor, rough, value), rough);
  }
};

struct Penalties {
  // clang-format off
#define FIELDS(X) \
  X(float, repetition_penalty) X(float, frequency_penalty) X(float, presence_penalty) X(int, repetition_from) \
  X(int, count_from) X(int, penalty_window) X(int, counted)
  // clang-format on
  TRT_SAMPLER_FIELDS(FIELDS)
#undef FIELDS

  // The first position that matters to a sequence of this length.
  DEVICE int start_for(int length) const { return max(repetition_from, length - penalty_window); }
  DEVICE u32 key_at(int position, int token) const { return CountTable::key_of(token, position >= count_from); }

  template <class Touch>
  DEVICE void mark(Touch touch) const {
    const int* tokens = items(row().header.tokens);
    const int end = row().header.length, counted = count_from, start = start_for(row().position);
#pragma unroll 1
    for (int first = start + threadIdx.x; first < end; first += kBatch * kThreads) {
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

// By one thread: brings the slot's table up to the drafts that lead to `node`, and then `token`.
DEVICE_CALL void count_emitted(const Launch& launch, int node, int token) {
  const Penalties& penalties = parameters<Penalties>();
  const CountTable table = CountTable::of(launch, row().slot);
  const int length = row().header.length, end = length + (node ? row().depths[node] : 0) + 1;
#pragma unroll 1
  for (int at = end - 1; at >= max(penalties.start_for(end), length); --at) {
    table.add(penalties.key_at(at, token), 1);
    if (node) token = row().drafts[node], node = row().parents[node];
  }
#pragma unroll 1
  for (int at = penalties.start_for(length); at < min(penalties.start_for(end), length); ++at)
    table.remove(penalties.key_at(at, token_at(at)));
  parameters<Penalties>(row().record).counted = end + 1;
}

}  // namespace trt_sampler
