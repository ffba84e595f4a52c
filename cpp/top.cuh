// The best token, and the best k. The k best tokens lie in the k best strips, so only those are re-read.
#pragma once

#include "cutoff.cuh"
#include "sort.cuh"

namespace trt_sampler {

// The lowest id among equal maxima, found by one warp: the first chunk that has it, then its strips in order.
DEVICE int best_token(u32 top) {
  u32 chunk = ~0u;
  for_summaries([&](ChunkSummary summary, u32 index) { chunk = min(chunk, summary.top == top ? index : ~0u); });
  const u32 first_strip = __reduce_min_sync(kAllLanes, chunk) * kStripsPerChunk;
  const Reader reader(kAdjusted);
#pragma unroll 1
  for (u32 strips = __ballot_sync(kAllLanes, Tables::of_row().best(kAdjusted)[first_strip + lane()] == top >> 16); strips; strips &= strips - 1) {
    const u32 first = (first_strip + __ffs(strips) - 1) * kStrip;
    const u32 equal = __ballot_sync(kAllLanes, reader[first + lane()] == unordered(top));
    if (equal) return first + __ffs(equal) - 1;
  }
  return -1;
}

// Counts each strip into bin_of(entry, strip).
template <class BinOf>
DEVICE void count_strips(Strips strips, BinOf bin_of) {
  for_own_entries(strips, [&](const Entries& entries) {
#pragma unroll
    for (int i = 0; i < Entries::kCount; ++i)
      if (entries[i] >= kOrderedLowest >> 16) count_in_bin(bin_of(entries[i], entries.strip(i)));
  });
  __syncthreads();
}

DEVICE_CALL int list_afresh(Strips strips, Key floor) {
  __syncthreads();  // the counters may still be being read
  if (threadIdx.x == 0) scratch.num_picked = scratch.num_listed = 0;
  __syncthreads();
  const Picked picked = pick_reaching(strips, floor, static_cast<u32>(floor) != 0);
  return picked.count > kFewStrips ? list_from_many(strips.view, picked, floor) : list_from_few(strips.view, picked, floor);
}

// For rows whose k-th best strip is far below the best, or tied with many others.
DEVICE int list_best_slowly(Strips strips, u32 k, Key floor) {
  constexpr int kFineBits = 6;  // 1,024 coarse bins cover all 16 bits
  u32 entry = strips.top >> 16;
  reset_scratch();
  count_strips(strips, [&](u32 other, u32) { return (entry - other) >> kFineBits; });
  const Crossing coarse = Crossing::at(k);
  if (coarse.found()) {
    entry -= coarse.bin << kFineBits;
    reset_scratch();
    count_strips(strips, [&](u32 other, u32) { return entry - other; });
    const Crossing fine = Crossing::at(k - coarse.before);
    entry -= fine.bin;
    floor = max(floor, floor_at(entry << 16));

    // Ties go to the lowest ids, so try the first few tied strips, as if they were full of ties, and then more.
    const u32 tied_value = entry == strips.top >> 16 ? strips.top : Strips::on_grid(entry);
    const u32 needed = k - coarse.before - fine.before, strip_shift = max(27 - __clz(row.num_chunks - 1), 0);
    reset_scratch();
    count_strips(strips, [&](u32 other, u32 strip) { return other == entry ? strip >> strip_shift : kBins; });
    for (u32 tried = needed / kStrip + 1;; tried = min(6 * tried, needed)) {
      const u32 end_strip = (Crossing::at(tried).bin + 1) << strip_shift;
      const Key guess = max(floor, make_key(tied_value, end_strip * kStrip - 1));
      const int count = list_afresh(strips, guess);
      if (count > kListCapacity) return list_afresh(strips, find_cutoff(strips, guess, k, false));
      if (count >= k || guess == floor) return count;
      if (tried >= needed) break;
    }
  }
  const int count = list_afresh(strips, floor);
  return count <= kListCapacity ? count : list_afresh(strips, find_cutoff(strips, floor, k, false));
}

// A floor that k tokens reach, and few more, from one histogram over the eight octaves below the top. It is 0 for a
// row where that is not enough. The scratch must be clear.
DEVICE Key floor_for_best(Strips strips, u32 k) {
  const u32 top = strips.top >> 16;
  if (!UNLIKELY(k > kThreads / 4)) {  // so few that it is enough to count each thread's best
    u32 best = 0;
    for_own_entries(strips, [&](const Entries& entries) { best = max(best, entries.greatest()); });
    if (best >= kOrderedLowest >> 16) count_in_bin(top - best);
    __syncthreads();
  } else {
    count_strips(strips, [&](u32 entry, u32) { return top - entry; });
  }
  const Crossing crossing = Crossing::at(k);
  return crossing.found() && crossing.through <= k + k / 4 + 64 ? floor_at((top - crossing.bin) << 16) : 0;
}

DEVICE_CALL int sort_best_slowly(Strips strips, u32 k, Key floor) {
  return sort_list(min(list_best_slowly(strips, k, floor), kListCapacity));
}

DEVICE_CALL int sort_best_from_many(Strips strips, u32 k, Key floor, Picked picked, Key least) {
  const int count = list_from_many(strips.view, picked, least);
  return count <= kListCapacity ? sort_list(count) : sort_best_slowly(strips, k, floor);
}

// Sorts the best tokens that reach `floor` into the list: k of them or more, if there are that many. Calls
// when_short(count) for a short list, which is still unsorted, or else when_sorted(count). The scratch must be clear.
template <class Short, class Sorted>
DEVICE int with_best(Strips strips, u32 k, Key floor, Short when_short, Sorted when_sorted) {
  const Key enough = floor_for_best(strips, k), least = max(floor, enough);
  if (UNLIKELY(!enough)) return when_sorted(sort_best_slowly(strips, k, floor));
  const Picked picked = pick_reaching(strips, least, false);
  if (UNLIKELY(picked.count > kFewStrips)) return when_sorted(sort_best_from_many(strips, k, floor, picked, least));
  const int count = list_from_few(strips.view, picked, least);
  if (!UNLIKELY(count > kShortList)) return when_short(count);
  return when_sorted(count <= kListCapacity ? sort_long_list(count) : sort_best_slowly(strips, k, floor));
}

// The same from any state of the scratch. Returns how many are sorted.
DEVICE_CALL int sort_best(Strips strips, u32 k, Key floor) {
  reset_scratch();
  return with_best(strips, k, floor, [](int count) { return sort_short_list(count); }, [](int count) { return count; });
}

}  // namespace trt_sampler
