// A row split by vocabulary. trt_sampler/backends/reference/shards.py is the specification.

// (count, error), and then (id, logit) pairs. The error NOTHING_LEFT marks tokens that min_tokens bans, from a shard
// that has no others. They count only if no shard has any.
DEVICE int* nominations_of(const Launch& launch, int shard, int place) {
  const i64 places = static_cast<i64>(launch.batch.size) * launch.batch.nodes;
  return launch.shards.candidates + (shard * places + place) * 2 * (1 + launch.shards.num_candidates);
}

DEVICE_CALL void nominate(const Launch& launch, int error) {
  const Flags filters = row().header.flags & kFlagsWith<Trait::kFilters>;
  const bool fits =
      has<TopK>() && top_k() <= launch.shards.num_candidates && !(filters & ~kFlagsWith<Trait::kSuitsShards>);
  if (has<Beams>() || (filters && !fits)) error = RowError::NEEDS_GATHER;
  int count = 0;
  if (!error && fits) {
    count = min(sort_best(Strips::of(kAdjusted), top_k(), kAnyFinite), top_k());
  } else if (!error) {
    set_kept(kAnyFinite, 0);
    const int winner = row().plan.greedy ? -1 : race_in_wide_kept(row().purpose);
    if (warp()) return;
    const int best = best_token(row().tops[kAdjusted]);  // it fixes the row's maximum, which the winner is rescored by
    const int id = lane() ? winner : best;
    count = winner < 0 || winner == best ? 1 : 2;
    if (lane() < count) scratch().list[lane()] = make_key(value_at(kAdjusted, id), id);
  }
  int* out = nominations_of(launch, 0, row().place);
  const bool has_yielded = row().plan.streams_alone;
  if (threadIdx.x == 0)
    out[0] = count, out[1] = error == RowError::NOTHING_LEFT ? 0
                             : error                         ? error
                             : has_yielded                   ? RowError::NOTHING_LEFT
                                                             : 0;
  FOR_BLOCK (index, count)
    out[2 + 2 * index] = id_of(scratch().list[index]),
                out[3 + 2 * index] = __float_as_int(value_of(scratch().list[index]));
}

// Returns the token, or minus the error.
DEVICE_CALL int elect(const Launch& launch) {
  constexpr u32 kErrorLimit = 256;
  bool has_regular = false;
  FOR_BLOCK (index, launch.shards.count) {
    const int* shard = nominations_of(launch, index, row().place);
    has_regular |= shard[0] > 0 && !shard[1];
  }
  has_regular = __syncthreads_or(has_regular);
  u32 first_error = 0;  // counted down from the limit, so that the least wins
  FOR_BLOCK (item, launch.shards.count * launch.shards.num_candidates) {
    const int* shard = nominations_of(launch, item / launch.shards.num_candidates, row().place);
    const int index = item % launch.shards.num_candidates;
    const bool has_yielded = shard[1] == RowError::NOTHING_LEFT;
    if (shard[1] && !has_yielded) first_error = max(first_error, kErrorLimit - shard[1] % kErrorLimit);
    if (index >= shard[0] || (has_yielded && has_regular)) continue;
    const int id = shard[2 + 2 * index];
    const float value = __int_as_float(shard[3 + 2 * index]);
    if (id >= 0 && id < launch.table.vocab_size && isfinite(value))
      scratch().list[atomicAdd(&scratch().num_listed, 1)] = make_key(value, id);
  }
  first_error = block_reduce<Max>(first_error);
  const int count = scratch().num_listed;
  if (first_error) return first_error - kErrorLimit;
  if (!count) return -RowError::NOTHING_LEFT;
  sort_list(count);
  return row().plan.greedy ? id_of(scratch().list[0]) : draw_from_unfiltered_list(count);
}
