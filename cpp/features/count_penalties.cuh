// The same three penalties, from a table of counts: an engine's, or the slot's own (row/counts.cuh).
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
  DEVICE void take(const Penalties& own) {
    count_repetition = own.repetition_penalty, count_frequency = own.frequency_penalty,
    count_presence = own.presence_penalty;
  }

  DEVICE float penalize(u32 id, float value, u32) const {
    Occurrences found =
        is_own() ? own_table()[id] : Occurrences{prompt_bits(id) & 1, u32(max(__ldg(items(output_counts) + id), 0))};
#pragma unroll 1
    for (int draft = 0; draft < depth(); ++draft) {  // the table lacks the drafts, each of which may push a token out
      const Penalties& own = parameters<Penalties>();
      const int left = row().header.length + draft - own.penalty_window;
      found.counted += row().path[draft] == id;
      if (is_own() && left >= own.repetition_from && token_at(left) == id)
        left < own.count_from ? --found.seen : --found.counted;
    }
    return penalized(value, found.counted | (found.seen ? kSeen : 0), count_repetition, count_frequency,
                     count_presence);
  }

  // Where the counts lie side by side, one load serves all eight. The others are taken a token at a time.
  DEVICE Floats penalize(Floats values, u32 first) const {
    if (first >= row().span.end) return values;
    u32 bits = 0;
    if (is_own() && !own_table().shape.has_cells) {
      bits = own_table().may_hold(first);
    } else {
      const Tallies tallies = is_own() ? own_tallies(first) : engine_tallies(first);
      const u32 unsure_from = depth() || !Divider::is_moderate(count_repetition) ? 1 : kUnsure;
      const Divider divider = Divider::by(count_repetition);
      const float frequency = count_frequency, presence = count_presence;
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        const bool is_unsure = (tallies.of[i] >= unsure_from) | (values[i] > 0) & !Divider::is_moderate(values[i]);
        bits |= is_unsure ? 1 << i : 0;
        values.set(i,
                   penalized(values[i], is_unsure ? 0 : tallies.of[i], divider.divisor, frequency, presence, divider));
      }
    }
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
    if (row().span.holds(id)) is_own() ? own_table().prefetch_from(id) : prefetch(items(output_counts) + id);
  }

 private:
  static DEVICE bool is_own() { return !kServesColumns || (kServesRecords && row().plan.has_table); }
  static DEVICE CountTable own_table() { return CountTable::of(shared_launch(), row().slot); }

  static constexpr u32 kUnsure = ~0u;  // the tally of a token that has to be looked up
  struct Tallies {
    u32 of[kVector];
  };

  static DEVICE Tallies own_tallies(u32 first) {
    const uint4 cells = __ldg(reinterpret_cast<const uint4*>(own_table().memory) + first / kVector);
    const u32 pairs[] = {cells.x, cells.y, cells.z, cells.w};
    Tallies tallies;
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      const Occurrences found = CountTable::in_cells(pairs[i / 2] >> i % 2 * 16);
      tallies.of[i] = CountTable::is_whole(found) ? found.counted | (found.seen ? kSeen : 0) : kUnsure;
    }
    return tallies;
  }

  DEVICE Tallies engine_tallies(u32 first) const {
    const Floats counts = Floats::load(reinterpret_cast<const float*>(items(output_counts)), first, row().span);
    const u32 seen = prompt_bits(first);
    Tallies tallies;
#pragma unroll
    for (int i = 0; i < kVector; ++i)  // -inf, past the span, is negative
      tallies.of[i] = max(static_cast<int>(counts.regs[i]), 0) | (seen >> i & 1 ? kSeen : 0);
    return tallies;
  }

  DEVICE u32 prompt_bits(u32 id) const {
    return prompt_bitmask.at ? __ldg(items(prompt_bitmask) + id / 32) >> id % 32 : 0;
  }
};
TRT_SAMPLER_FEATURE(CountPenalties, "count_penalties", Trait::kPenalizes | Trait::kChangesValues | Trait::kFromColumns);

}  // namespace trt_sampler
