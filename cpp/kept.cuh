// The kept set: min-p, top-k and top-p, each of which raises a floor.
#pragma once

#include "top.cuh"

namespace trt_sampler {

struct Kept {
  Key floor;
  Mass mass;
  int count;   // 0 if the set is not in the list
  int sorted;  // how many of the row's best tokens the list holds

  DEVICE bool holds(Key key) const { return key >= floor; }
};

// Rounding up makes `logit >= floor` the exact comparison.
DEVICE Key min_p_floor(float top) {
  if (!(row.header.min_p > 0)) return kAnyFinite;
  return max(kAnyFinite, floor_at(ordered(__fadd_ru(top, row.header.temperature * logf(row.header.min_p)))));
}

// A token is kept if the mass ahead of it is less than this.
DEVICE Mass top_p_target(Mass total) {
  return max(1ull, __double2ull_ru(static_cast<double>(row.header.top_p) * __ull2double_rz(total)));
}

// Top-p over the first `count` of the sorted list. `total` is the mass to renormalise by, or 0 for their own.
DEVICE Kept trim_list(int count, int sorted, Softmax softmax, Mass total) {
  const int each = (count + kThreads - 1) / kThreads;
  const int first = min(threadIdx.x * each, count), end = min(first + each, count);
  Mass mine = 0, listed;
  for (int index = first; index < end; ++index) mine += softmax.mass(value_of(scratch.list[index]));
  Mass ahead = block_exclusive_sum(mine, listed);
  const Mass target = row.header.top_p < 1 ? top_p_target(total ? total : listed) : ~0ull;
  if (listed < target) return {count ? scratch.list[count - 1] : ~0ull, listed, count, sorted};

  if (ahead < target && ahead + mine >= target) {  // true in one thread
    int index = first;
    while (ahead < target) ahead += softmax.mass(value_of(scratch.list[index++]));
    scratch.best = ahead, scratch.num_picked = index;
  }
  __syncthreads();
  return {scratch.list[scratch.num_picked - 1], scratch.best, scratch.num_picked, sorted};
}

// The mass that top-p renormalises by, when no top-k comes before it.
DEVICE Mass mass_after_min_p(Strips strips, Key floor, Softmax softmax) {
  return row.header.min_p > 0 ? mass_reaching(strips, floor, softmax) : streamed_mass(softmax);
}

// No top-k, or one past the list's capacity.
DEVICE_CALL Kept find_wide_kept(Strips strips, Key floor, Softmax softmax) {
  const int k = row.header.top_k;
  if (k) floor = find_cutoff(strips, floor, k, false, softmax);
  if (!(row.header.top_p < 1) && !row.needs_kept) return {floor};
  const Mass total = k ? mass_reaching(strips, floor, softmax) : mass_after_min_p(strips, floor, softmax);
  if (!(row.header.top_p < 1)) return {floor, total};

  const Mass target = top_p_target(total);
  for (const int guess : {96, 1280}) {  // most rows' nucleus is short; each guess suits one of the two sorts
    const int count = list_best(strips, guess, floor);
    const Kept kept = trim_list(count, count, softmax, total);
    if (kept.mass >= target || count < guess) return kept;
  }
  floor = find_cutoff(strips, floor, target, true, softmax);
  return {floor, row.needs_kept ? mass_reaching(strips, floor, softmax) : 0};
}

// A wide set's mass is worked out only for `row.needs_kept`.
DEVICE Kept find_kept(Strips strips, Softmax softmax) {
  const Key floor = min_p_floor(softmax.top);
  const int k = row.header.top_k;
  if (!k || k > kListCapacity) return find_wide_kept(strips, floor, softmax);
  const int sorted = list_best(strips, k, floor);
  return trim_list(min(sorted, k), sorted, softmax, 0);
}

// The sum of term(value, id) over the kept tokens.
template <class Term>
DEVICE Mass sum_kept(Strips strips, const Kept& kept, Term term) {
  if (!kept.count) return sum_reaching<Mass>(strips, kept.floor, term);
  Mass sum = 0;
  for (int index = threadIdx.x; index < kept.count; index += kThreads)
    sum += term(value_of(scratch.list[index]), id_of(scratch.list[index]));
  return block_reduce<Sum>(sum);
}

}  // namespace trt_sampler
