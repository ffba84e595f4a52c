// The best token, and the best k. The k best tokens lie in the k best strips, so only those are re-read.
#pragma once

#include "select/cutoff.cuh"
#include "select/sort.cuh"

namespace trt_sampler {

// The lowest id among equal maxima, found by one warp: the first chunk that has it, then its strips in order.
DEVICE int best_token(u32 top) {
  u32 chunk = ~0u;
  for_summaries([&](ChunkSummary summary, u32 index) { chunk = min(chunk, summary.top == top ? index : ~0u); });
  const u32 first_strip = __reduce_min_sync(kAllLanes, chunk) * kStripsPerChunk;
  const Reader reader(kAdjusted);
#pragma unroll 1
  for (u32 strips = __ballot_sync(kAllLanes, Tables::of_row().best(kAdjusted)[first_strip + lane()] == top >> 16);
       strips; strips &= strips - 1) {
    const u32 first = (first_strip + __ffs(strips) - 1) * kStrip;
    const u32 equal = __ballot_sync(kAllLanes, reader[first + lane()] == unordered(top));
    if (equal) return first + __ffs(equal) - 1;
  }
  return -1;
}

// Bins that are even in value, counted down from the row's top.
struct ValueBins {
  float top, per_unit;

  DEVICE u32 of(float value) const { return __float2uint_rz((top - value) * per_unit); }
  // Every value in this bin or an earlier one reaches it, whatever the rounding.
  DEVICE Key floor_through(u32 bin) const {
    return max(kAnyFinite, floor_at(ordered(__fsub_rd(top, __fdividef(bin + 1.01f, per_unit)))));
  }
};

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

// Lists the tokens that reach `floor`, from any state of the scratch. It leaves the bins alone.
DEVICE_CALL int list_afresh(Strips strips, Key floor) {
  const Picked picked = pick_afresh(strips, floor);
  return picked.count > kFewStrips ? list_from_many(strips.view, picked, floor)
                                   : list_from_few(strips.view, picked, floor);
}

// Counts tokens instead of strips, for rows whose best tokens share their strips, or that have fewer than k strips.
DEVICE_CALL int list_best_of_crowd(Strips strips, u32 k, Key floor) {
  const float top = unordered(strips.top), least = value_of(floor);
  const ValueBins bins{top, (kBins - 1) / fminf(fmaxf(top - least, 1e-6f), 64)};
  reset_scratch();
  for_vectors(strips, pick_afresh(strips, floor), [&](const Floats& values, u32) {
#pragma unroll
    for (int i = 0; i < kVector; ++i)
      if (values[i] >= least) count_in_bin(bins.of(values[i]));
  });
  __syncthreads();
  const Crossing crossing = Crossing::at(k);
  if (crossing.found()) floor = max(floor, bins.floor_through(crossing.bin));
  const int count = !crossing.found() || crossing.through <= kListCapacity ? list_afresh(strips, floor) : INT_MAX;
  return count <= kListCapacity ? count : min(list_afresh(strips, find_cutoff(strips, floor, k, false)), kListCapacity);
}

// For rows whose k-th best strip is far below the best, or tied with many others.
DEVICE_CALL int list_best_slowly(Strips strips, u32 k, Key floor) {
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
    const u32 needed = k - coarse.before - fine.before, strip_shift = max(27 - __clz(row().num_chunks - 1), 0);
    reset_scratch();
    count_strips(strips, [&](u32 other, u32 strip) { return other == entry ? strip >> strip_shift : kBins; });
    for (u32 tried = needed / kStrip + 1;;) {
      const u32 end_strip = (Crossing::at(tried).bin + 1) << strip_shift;
      const Key guess = max(floor, make_key(tied_value, end_strip * kStrip - 1));
      const int count = list_afresh(strips, guess);
      if (count > kListCapacity) return list_best_of_crowd(strips, k, guess);
      if (count >= k || guess == floor) return count;
      if (tried >= needed) break;
      const u32 found = max(count - static_cast<int>(k - needed), 1);  // about how many ties those strips held
      tried = min(max(tried * needed / found, tried) * 3 / 2 + 4, needed);
    }
  }
  return list_best_of_crowd(strips, k, floor);
}

// A floor that k tokens reach, and few more, from one histogram of the strips. It is 0 for a row where that is not
// enough. The scratch must be clear.
DEVICE Key floor_for_best(Strips strips, u32 k) {
  const ValueBins bins{unordered(strips.top), 32};  // a model's k-th logit is within 32 of its best
  const auto bin_of = [&](u32 entry, u32) { return bins.of(unordered(entry << 16)); };
  if (LIKELY(k <= kThreads / 4)) {  // so few that it is enough to count each thread's best
    u32 best = 0;
    for_own_entries(strips, [&](const Entries& entries) { best = max(best, entries.greatest()); });
    if (best >= kOrderedLowest >> 16) count_in_bin(bin_of(best, 0));
    __syncthreads();
  } else {
    count_strips(strips, bin_of);
  }
  const Crossing crossing = Crossing::at(k);
  return crossing.found() && crossing.through <= k + k / 4 + 64 ? bins.floor_through(crossing.bin) : 0;
}

DEVICE_CALL int list_best_from_many(Strips strips, u32 k, Key floor, Picked picked) {
  const int count = list_from_many(strips.view, picked, floor);
  return count <= kListCapacity ? count : list_best_of_crowd(strips, k, floor);
}

// Lists the best tokens that reach `floor`, in any order: k of them or more, if there are that many. Returns their
// count. The scratch must be clear.
DEVICE int list_best(Strips strips, u32 k, Key floor) {
  const Key enough = floor_for_best(strips, k), least = max(floor, enough);
  if (UNLIKELY(!enough)) return list_best_slowly(strips, k, floor);
  const Picked picked = pick_reaching(strips, least, false);
  if (UNLIKELY(picked.count > kFewStrips)) return list_best_from_many(strips, k, least, picked);
  const int count = list_from_few(strips.view, picked, least);
  return UNLIKELY(count > kListCapacity) ? list_best_of_crowd(strips, k, least) : count;
}

// The same where the table holds upper bounds. A list is always the best tokens of the row, but may be short of k.
// Penalties take few tokens out of the best, so a little more than k is nearly always enough.
DEVICE_CALL int list_best_within_bounds(Strips strips, u32 k, Key floor) {
#pragma unroll 1
  for (u32 tries = 0, wanted = k + k / 2 + 8; tries < 2; ++tries, wanted *= 8) {
    const int count = list_best(strips, min(wanted, kListCapacity), floor);
    if (count >= k) return count;
    reset_scratch();
  }
  return list_best_of_crowd(strips, k, floor);
}

// Either of them, sorted, from any state of the scratch.
DEVICE_CALL int sort_best(Strips strips, u32 k, Key floor) {
  reset_scratch();
  if (is_bounded() && strips.view == kAdjusted) return sort_list(list_best_within_bounds(strips, k, floor));
  return sort_list(list_best(strips, k, floor));
}

}  // namespace trt_sampler
