// A row split by vocabulary. trt_sampler/ops/reference/shards.py is the specification.
#pragma once

#include "race.cuh"

namespace trt_sampler {

// (count, error), and then (id, logit) pairs.
DEVICE int* nominations_of(const Launch& launch, int shard, int place) {
  const i64 places = static_cast<i64>(launch.num_entries) * launch.nodes;
  return launch.candidates + (shard * places + place) * 2 * (1 + launch.num_candidates);
}

DEVICE_CALL void nominate(const Launch& launch, int error) {
  const Header& header = row.header;
  const bool unfiltered = !header.top_k && !(header.top_p < 1) && !(header.min_p > 0);
  const bool fits = header.top_k && header.top_k <= launch.num_candidates;
  if (header.flags & Flag::BEAM || !(row.plan.greedy || unfiltered || fits)) error = RowError::NEEDS_GATHER;
  int count = 0;
  if (!error && !row.plan.greedy && fits) {
    count = min(sort_best(Strips::of(kAdjusted), header.top_k, kAnyFinite), header.top_k);
  } else if (!error) {
    set_kept(kAnyFinite, 0);
    const int winner = row.plan.greedy ? -1 : race_in_wide_kept(row.purpose, NoHandicap{});
    if (warp()) return;
    const int best = best_token(row.tops[kAdjusted]);  // it fixes the row's maximum, which the winner is rescored by
    const int id = lane() ? winner : best;
    count = winner < 0 || winner == best ? 1 : 2;
    if (lane() < count) scratch.list[lane()] = make_key(value_at(kAdjusted, id), id);
  }
  int* out = nominations_of(launch, 0, row.place);
  if (threadIdx.x == 0) out[0] = count, out[1] = error == RowError::NOTHING_LEFT ? 0 : error;
#pragma unroll 1
  for (int index = threadIdx.x; index < count; index += kThreads)
    out[2 + 2 * index] = id_of(scratch.list[index]), out[3 + 2 * index] = __float_as_int(value_of(scratch.list[index]));
}

// Returns the token, or minus the error.
DEVICE_CALL int elect(const Launch& launch) {
  constexpr u32 kErrorLimit = 256;
  u32 first_error = 0;  // counted down from the limit, so that the least wins
#pragma unroll 1
  for (int item = threadIdx.x; item < launch.num_shards * launch.num_candidates; item += kThreads) {
    const int* shard = nominations_of(launch, item / launch.num_candidates, row.place);
    const int index = item % launch.num_candidates;
    if (shard[1]) first_error = max(first_error, kErrorLimit - shard[1] % kErrorLimit);
    if (index >= shard[0]) continue;
    const int id = shard[2 + 2 * index];
    const float value = __int_as_float(shard[3 + 2 * index]);
    if (id >= 0 && id < launch.vocab_size && isfinite(value))
      scratch.list[atomicAdd(&scratch.num_listed, 1)] = make_key(value, id);
  }
  first_error = block_reduce<Max>(first_error);
  int count = scratch.num_listed;
  if (first_error) return first_error - kErrorLimit;
  if (!count) return -RowError::NOTHING_LEFT;
  sort_list(count);
  if (row.plan.greedy) return id_of(scratch.list[0]);

  const Softmax softmax{value_of(scratch.list[0]), row.inverse_temperature};
  const Key floor = min_p_floor(softmax.top);
  if (row.header.top_k) count = min(count, row.header.top_k);
  u32 reached = 0;
#pragma unroll 1
  for (int index = threadIdx.x; index < count; index += kThreads) reached += scratch.list[index] >= floor;
  trim_any_list(block_reduce<Sum>(reached), 0, softmax, 0);
  return race_in_list(softmax, row.purpose, NoHandicap{});
}

}  // namespace trt_sampler
