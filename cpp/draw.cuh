// The plain draw, by the quickest route that a row's filters allow. All routes give the same token.
#pragma once

#include "nucleus.cuh"
#include "race.cuh"

namespace trt_sampler {

// One warp finds the kept set while four others score the list. Warp 0 gets the token.
DEVICE int draw_from_short_list(u32 sorted) {
  sort_short_list(sorted);
  const Softmax softmax = row.softmax();
  const u32 count = min(sorted, row.header.top_k), index = threadIdx.x - 32;
  if (is_warp(0)) trim_list<true>(count, sorted, softmax, 0);
  if (index < count)
    scratch.scores[index] = score_of(scratch.list[index], softmax, row.noise(row.purpose), NoHandicap{});
  __syncthreads();
  if (!is_warp(0)) return -1;
  const u32 kept = row.kept.count;
  Key best = 0;
#pragma unroll
  for (u32 i = 0; i < kShortList; i += 32) best = max(best, lane() + i < kept ? scratch.scores[lane() + i] : 0);
  return id_of(Max::in_warp(best));
}

DEVICE_CALL int draw_from_long_list(u32 count) {
  const u32 sorted = sort_long_list(count);
  trim_list<false>(min(sorted, row.header.top_k), sorted, row.softmax(), 0);
  __syncthreads();
  return row.draft_row ? -1 : race_in_list(row.softmax(), row.purpose, NoHandicap{});
}

DEVICE_CALL int draw_from_wide_kept() {
  __syncthreads();  // for what sum_chunks() found
  find_wide_kept();
  return row.draft_row ? -1 : race_in_kept(row.purpose, NoHandicap{});  // verification has a race of its own
}

DEVICE int race_above(Key floor) { return race_in_strips(floor, row.purpose, NoHandicap{}); }

// Top-p needs no floor for a draw. `token` won among more tokens than are kept, so it is the true winner if it is
// kept itself, and if it is not, every kept token is ahead of it.
DEVICE_CALL int draw_from_nucleus(int token) {
  constexpr int kMaxRounds = 4;  // about 1 + ln(1 / p) are needed
#pragma unroll 1
  for (int round = 1; token >= 0; ++round) {
    const Key key = make_key(Reader(kAdjusted)[token], token);
    const Membership membership = top_p_membership(key);
    if (membership == kKept) return token;
    if (membership == kTooClose || round == kMaxRounds) break;
    reset_scratch();
    token = race_above(key + 1);
  }
  return draw_from_wide_kept();
}

// Warp 0 gets the token. With `needs_kept`, `row.kept` is set after the next barrier. The scratch must be clear.
DEVICE int draw() {
  const Plan plan = row.plan;
  const u32 top = row.tops[kAdjusted];
  if (plan.greedy) {
    const int token = is_warp(0) ? best_token(top) : -1;
    if (plan.needs_kept && threadIdx.x == 0) row.kept = {make_key(top, token), to_mass(1)};
    return token;
  }
  const Strips strips{kAdjusted, top};
  const Key floor = min_p_floor(unordered(top));
  if (plan.bounds) {
    const int token = race_above(floor);
    return row.header.top_p < 1 ? draw_from_nucleus(token) : token;
  }
  const u32 k = row.header.top_k;
  if (!k || k > kListCapacity) return draw_from_wide_kept();
  const int count = list_best(strips, k, floor);
  return UNLIKELY(count > kShortList) ? draw_from_long_list(count) : draw_from_short_list(count);
}

}  // namespace trt_sampler
