// The kept set: min-p, top-k and top-p, each of which raises a floor.
#pragma once

#include "top.cuh"

namespace trt_sampler {

// Rounding up makes `logit >= floor` the exact comparison.
DEVICE Key min_p_floor(float top) {
  if (!(row.header.min_p > 0)) return kAnyFinite;
  return max(kAnyFinite, floor_at(ordered(__fadd_ru(top, row.header.temperature * logf(row.header.min_p)))));
}

// A token is kept if the mass ahead of it is less than this.
DEVICE Mass top_p_target(Mass total) {
  return max(1ull, __double2ull_ru(static_cast<double>(row.header.top_p) * __ull2double_rz(total)));
}

// Top-p over the first `count` of the sorted list, by the whole block or, for a short list, by one warp. `total` is
// the mass to renormalise by, or 0 for their own. `row.kept` has the result after the next barrier.
template <bool kOneWarp>
DEVICE void trim_list(u32 count, int sorted, Softmax softmax, Mass total) {
  constexpr int kEach = kListCapacity / kThreads;
  static_assert(kShortList == 32 * kEach);
  const u32 first = kEach * (kOneWarp ? lane() : threadIdx.x);
  float values[kEach];  // past the count they are stale; reading them anyway keeps the four free of branches
#pragma unroll
  for (int i = 0; i < kEach; ++i) values[i] = value_of(scratch.list[first + i]);
  Mass through[kEach], mine = 0, ahead, listed;
#pragma unroll
  for (int i = 0; i < kEach; ++i) through[i] = mine += softmax.mass(first + i < count ? values[i] : -INFINITY);
  if constexpr (kOneWarp) {
    ahead = warp_inclusive_sum(mine) - mine;
    listed = __shfl_sync(kAllLanes, ahead + mine, 31);
  } else {
    ahead = block_exclusive_sum(mine, listed);
  }
  const Mass target = row.header.top_p < 1 ? top_p_target(total ? total : listed) : ~0ull;
  if (listed < target ? first != 0 : ahead >= target || ahead + mine < target) return;  // all threads but one
  if (listed >= target) {
#pragma unroll
    for (int i = kEach - 1; i >= 0; --i)
      if (ahead + through[i] >= target) count = first + i + 1, listed = ahead + through[i];
  }
  row.kept = {count ? scratch.list[count - 1] : ~0ull, listed, static_cast<int>(count), sorted};
}

DEVICE_CALL void trim_any_list(u32 count, int sorted, Softmax softmax, Mass total) {
  trim_list<false>(count, sorted, softmax, total);
  __syncthreads();
}

DEVICE void set_kept(Key floor, Mass mass) {
  __syncthreads();  // a guess may still be being read
  if (threadIdx.x == 0) row.kept = {floor, mass};
  __syncthreads();
}

// The mass that top-p renormalises by, when no top-k comes before it. A barrier must follow sum_chunks().
DEVICE Mass mass_after_min_p(Strips strips, Key floor) {
  return row.header.min_p > 0 ? mass_reaching(strips, floor) : row.whole_mass;
}

// Sets `row.kept` where there is no top-k, or one past the list's capacity. Its mass is only for `needs_kept`.
DEVICE_CALL void find_wide_kept() {
  const Strips strips = Strips::of(kAdjusted);
  const int k = row.header.top_k;
  const bool has_top_p = row.header.top_p < 1;
  Key floor = min_p_floor(unordered(strips.top));
  if (k) floor = find_cutoff(strips, floor, k, false);
  if (!has_top_p && !row.plan.needs_kept) return set_kept(floor, 0);
  const Mass total = k ? mass_reaching(strips, floor) : mass_after_min_p(strips, floor);
  if (!has_top_p) return set_kept(floor, total);

#pragma unroll 1
  for (int guess = 80; guess <= 1280; guess *= 16) {  // most rows' nucleus is short; each guess suits one of the sorts
    const int count = sort_best(Strips::of(kAdjusted), guess, floor);
    trim_any_list(count, count, row.softmax(), total);
    if (row.kept.mass >= top_p_target(total) || count < guess) return;
  }
  floor = find_cutoff(Strips::of(kAdjusted), floor, top_p_target(total), true);
  set_kept(floor, row.plan.needs_kept ? mass_reaching(Strips::of(kAdjusted), floor) : 0);
}

// The sum of term(value, id) over the kept tokens.
template <class Term>
DEVICE Mass sum_kept(Term term) {
  if (!row.kept.count) return sum_reaching<Mass>(Strips::of(kAdjusted), row.kept.floor, term);
  Mass sum = 0;
#pragma unroll 1
  for (int index = threadIdx.x; index < row.kept.count; index += kThreads)
    sum += term(value_of(scratch.list[index]), id_of(scratch.list[index]));
  return block_reduce<Sum>(sum);
}

}  // namespace trt_sampler
