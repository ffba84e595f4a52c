// The best token, and the best k. The k best tokens lie in the k best strips, so only those are re-read.
#pragma once

#include "cutoff.cuh"
#include "sort.cuh"

namespace trt_sampler {

// The lowest id among equal maxima. It lies in the first chunk that reaches the row's maximum.
DEVICE Key best_token(u32 top) {
  u32 first_chunk = ~0u;
  for (int index = row.span.first_chunk() + lane(); index < row.span.end_chunk(); index += 32)
    if (row.tables.chunks[index].top == top) first_chunk = min(first_chunk, index);
  const int first = __reduce_min_sync(kAllLanes, first_chunk) * kChunk + threadIdx.x;
  const float low = value_at(kAdjusted, first), high = value_at(kAdjusted, first + kThreads);
  static_assert(kChunk == 2 * kThreads);
  return block_reduce<Max>(max(make_key(low, first), make_key(high, first + kThreads)));
}

// A floor that at least k tokens reach and, on most rows, not many more. It bisects on the order of the strips.
DEVICE Key floor_for_best(Strips strips, int k) {
  constexpr int kStripBits = 15, kLastStrip = (1 << kStripBits) - 1;
  const u16* table = strips.table();
  const auto order = [&](int strip) { return static_cast<u32>(table[strip]) << kStripBits | (kLastStrip - strip); };
  // For a small k it is enough to count each thread's best strip, and a barrier does that.
  const bool by_thread = k <= kThreads / 2;
  u32 mine = 0;
  if (by_thread) for_own_strips([&](int strip) { mine = max(mine, order(strip)); });
  const auto count = [&](u32 least) -> int {
    if (by_thread) return __syncthreads_count(mine >= least);
    u32 reached = 0;
    for_own_strips([&](int strip) { reached += order(strip) >= least; });
    return block_reduce<Sum>(reached);
  };

  // Equal entries are equal logits only in an exact table, so only there can ids break the tie.
  const u32 step = strips.exact() ? 1 : 1 << kStripBits;
  constexpr u32 kNone = kOrderedLowest >> 16 << kStripBits;
  constexpr u32 kFirstGuess = 512u << kStripBits;  // four octaves below the top
  u32 low = kNone, high = ((strips.top >> 16) + 1) << kStripBits;
  u32 probe = max(high, low + 2 * kFirstGuess) - kFirstGuess;
  int at_low = INT_MAX;
  while (high - low > step) {
    const int reached = count(probe);
    if (reached < k) high = min(high, probe);
    if (reached >= k) low = probe, at_low = reached;
    // A few strips too many cost less than more rounds, and splitting a tie takes many.
    if (at_low <= k + (high - low > 1 << kStripBits ? k / 8 + 8 : k / 4 + 64)) break;
    // Whole entries first, then the strips within one.
    const u32 half = (high - low) / 2;
    probe = low + (half >> kStripBits ? half >> kStripBits << kStripBits : half);
  }
  const u32 entry = low >> kStripBits, last_strip = kLastStrip - (low & kLastStrip);
  if (last_strip == kLastStrip) return floor_at(entry << 16);
  return Strips::ceiling(entry, last_strip, true, ~0u) - (kStrip - 1);
}

// Sorts the best tokens that reach `floor` into the list: k of them or more, if there are that many.
DEVICE_CALL int list_best(Strips strips, int k, Key floor) {
  floor = max(floor, floor_for_best(strips, k));
  int count = list_reaching(strips, floor);
  if (count > kListCapacity)
    count = min(list_reaching(strips, find_cutoff(strips, floor, k, false, {})), kListCapacity);
  sort_list(count);
  return count;
}

}  // namespace trt_sampler
