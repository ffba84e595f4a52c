// The same three penalties, from an engine's table of counts.
//
// Idea: penalties nearly always lower logits, and then a strip's raw maximum bounds its adjusted one. So the stream
//       leaves them out, and only the tokens that the selection reads again are looked up.
// Cost: it follows the size of the kept set, not the history. Penalties that raise logits, and sums over the whole
//       row, have the stream read the counts too.
#pragma once

#include "features/penalties.cuh"

namespace trt_sampler {

struct CountPenalties {
  // clang-format off
#define FIELDS(X) \
  X(List<int>, output_counts) X(List<u32>, prompt_bitmask) X(float, count_repetition) X(float, count_frequency) \
  X(float, count_presence)
  // clang-format on
  TRT_SAMPLER_FIELDS(FIELDS)
#undef FIELDS

  DEVICE Use settle(int) const {
    return (count_repetition != 1) | (count_frequency != 0) | (count_presence != 0) ? kOn : kOff;
  }
  DEVICE bool only_lowers() const { return (count_repetition >= 1) & (count_frequency >= 0) & (count_presence >= 0); }

  DEVICE float penalize(u32 id, float value, u32) const {
    u32 tally = max(__ldg(items(output_counts) + id), 0) | (prompt_bits(id) & 1 ? kSeen : 0);
#pragma unroll 1
    for (int draft = 0; draft < depth(); ++draft) tally += row().path[draft] == id;  // the table lacks the drafts
    return penalized(value, tally, count_repetition, count_frequency, count_presence);
  }

  // Most vectors have no token that has occurred. The others are taken a token at a time, which keeps this small.
  DEVICE Floats penalize(Floats values, u32 first) const {
    if (first >= row().span.end) return values;
    const Floats counts = Floats::load(reinterpret_cast<const float*>(items(output_counts)), first, row().span);
    u32 bits = prompt_bits(first) & 0xff;
#pragma unroll
    for (int i = 0; i < kVector; ++i) bits |= static_cast<int>(counts.regs[i]) > 0 ? 1 << i : 0;  // -inf past the span
#pragma unroll 1
    for (int draft = 0; draft < depth(); ++draft)
      bits |= row().path[draft] - first < kVector ? 1 << row().path[draft] - first : 0;
#pragma unroll 1
    for (; bits; bits &= bits - 1) {
      const u32 index = __ffs(bits) - 1;
      if (first + index >= row().span.end) break;
      float value = values[0];
#pragma unroll
      for (int i = 1; i < kVector; ++i) value = i == index ? values[i] : value;
      value = penalize(first + index, value, 0);
#pragma unroll
      for (int i = 0; i < kVector; ++i) values.set(i, i == index ? value : values[i]);
    }
    return values;
  }

  // Starts the loads for a strip.
  DEVICE void prefetch_from(u32 id) const {
    if (row().span.holds(id)) prefetch(items(output_counts) + id);
  }

 private:
  DEVICE u32 prompt_bits(u32 id) const {
    return prompt_bitmask.at ? __ldg(items(prompt_bitmask) + id / 32) >> id % 32 : 0;
  }
};
TRT_SAMPLER_FEATURE(CountPenalties, "count_penalties",
                    Trait::kPenalizes | Trait::kChangesValues | Trait::kFromColumns | Trait::kColumnsOnly);

}  // namespace trt_sampler
