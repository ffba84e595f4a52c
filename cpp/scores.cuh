// Logprobs, ranks, entropy and the kept set. trt_sampler/ops/reference/scores.py is the specification.
#pragma once

#include "kept.cuh"

namespace trt_sampler {

DEVICE int* scores_at(const Launch& launch, int place) {
  return launch.scores + static_cast<i64>(place) * launch.scores_width;
}

// The distribution that the request's logprobs are about.
struct Scored {
  Strips strips;
  Softmax softmax;
  Key floor;

  DEVICE float logprob(Key key) const { return key >= floor ? softmax.logprob(value_of(key)) : -INFINITY; }
  DEVICE Key key_of(int id) const { return make_key(value_at(strips.view, id), id); }
};

// Returns how many of the row's best tokens the list then holds.
DEVICE_CALL int write_kept_set(const Launch& launch, Strips strips, Kept kept) {
  const int count = kept.count ? kept.count : count_reaching(strips, kept.floor);
  if (threadIdx.x == 0) scores_at(launch, row.place)[ScoreColumn::KEPT_COUNT] = count;
  const int written = launch.kept_ids ? min(count, launch.kept_width) : 0;
  if (kept.sorted < written) kept.sorted = list_best(strips, written, kAnyFinite);
  for (int index = threadIdx.x; index < written; index += kThreads)
    launch.kept_ids[static_cast<i64>(row.place) * launch.kept_width + index] = id_of(scratch.list[index]);
  return kept.sorted;
}

DEVICE_CALL float kept_entropy(Strips strips, Kept kept, Softmax softmax) {
  const Mass moment =
      sum_kept(strips, kept, [&](float value, int) { return to_mass(-moment_of(softmax.bits(value))); });
  return softmax.log_sum + kLn2 * from_mass(moment) / from_mass(kept.mass);
}

// `sorted` is how many of this view's best tokens the list holds.
DEVICE int rank_of(Strips strips, Key key, int sorted) {
  if (!sorted || key < scratch.list[sorted - 1]) return 1 + count_reaching(strips, key + 1);
  int rank = 1;
  for (int first = 0; first < sorted; first += kThreads)
    rank += __syncthreads_count(first + threadIdx.x < sorted && scratch.list[first + threadIdx.x] > key);
  return rank;
}

// Writes what does not depend on the token, and puts the rest into `picks` for commit to write.
DEVICE_CALL void write_scores(const Launch& launch, Tops tops, Kept kept, Pick* picks, int num_picks) {
  const int flags = row.score_flags;
  const bool processed = flags & Flag::PROCESSED;
  const Strips adjusted{kAdjusted, tops.adjusted};
  int* out = scores_at(launch, row.place);

  float entropy = 0;
  Softmax raw = row.sums_raw ? streamed_raw_softmax(tops.raw, entropy) : Softmax{};
  Scored scored{{kRaw, tops.raw}, raw, 0};
  if (processed) {
    scored = {adjusted, {unordered(tops.adjusted), row.inverse_temperature, logf(from_mass(kept.mass))}, kept.floor};
    if (flags & Flag::ENTROPY) entropy = kept_entropy(adjusted, kept, scored.softmax);
  }
  if (flags & Flag::RAW_LOGPROB && raw.inverse_temperature != 1)
    raw = softmax_by_pass(row.logits, row.dtype, row.span, 1);
  int sorted = flags & Flag::KEPT_IDS ? write_kept_set(launch, adjusted, kept) : kept.sorted;
  if (!processed && row.adjusted) sorted = 0;

  const int num_top = min(row.header.num_top, launch.num_top), named_at = ScoreColumn::TOP + 2 * launch.num_top;
  // A few more cost nothing, and usually hold the drawn token's rank too.
  if (sorted < num_top) sorted = list_best(scored.strips, max(num_top, 48), kAnyFinite);
  for (int index = threadIdx.x; index < num_top; index += kThreads) {
    out[ScoreColumn::TOP + 2 * index] = index < sorted ? id_of(scratch.list[index]) : -1;
    out[ScoreColumn::TOP + 2 * index + 1] =
        __float_as_int(index < sorted ? scored.logprob(scratch.list[index]) : -INFINITY);
  }
  for (int index = threadIdx.x; index < min(row.header.num_named, launch.scores_width - named_at); index += kThreads)
    out[named_at + index] = __float_as_int(scored.logprob(scored.key_of(row.record[row.header.named_at + index])));
  if (threadIdx.x == 0) out[ScoreColumn::ENTROPY] = __float_as_int(entropy), out[ScoreColumn::NAMED_AT] = named_at;

  for (int index = 0; index < num_picks; ++index) {
    Pick& pick = picks[index];
    const Key key = scored.key_of(pick.token);
    // Relaxed acceptance can emit a draft that is not a greedy row's best token.
    pick.logprob = processed && row.greedy ? 0 : scored.logprob(key);
    if (flags & Flag::RAW_LOGPROB) pick.raw_logprob = raw.logprob(value_at(kRaw, pick.token));
    if (flags & Flag::LOGPROBS) pick.rank = rank_of(scored.strips, key, sorted);
  }
}

}  // namespace trt_sampler
