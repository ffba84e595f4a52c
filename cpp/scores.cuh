// Logprobs, ranks, entropy and the kept set. trt_sampler/ops/reference/scores.py is the specification.
#pragma once

#include "kept.cuh"

namespace trt_sampler {

DEVICE int* scores_at(const Launch& launch, int place) {
  return launch.scores + static_cast<i64>(place) * launch.scores_width;
}

// The distribution that the request's logprobs are about.
struct Scored {
  View view;
  Softmax softmax;
  Key floor;

  static DEVICE Scored of_row() {
    if (!(row.score_flags & Flag::PROCESSED)) return {kRaw, row.raw, 0};
    return {kAdjusted, {row.softmax().top, row.inverse_temperature, logf(from_mass(row.kept.mass))}, row.kept.floor};
  }

  DEVICE float logprob(Key key) const { return key >= floor ? softmax.logprob(value_of(key)) : -INFINITY; }
  DEVICE Key key_of(int id) const { return make_key(value_at(view, id), id); }
};

// Returns how many of the row's best tokens the list then holds.
DEVICE_CALL int write_kept_set(const Launch& launch, int sorted) {
  const int count = row.kept.count ? row.kept.count : count_reaching(Strips::of(kAdjusted), row.kept.floor);
  if (threadIdx.x == 0) scores_at(launch, row.place)[ScoreColumn::KEPT_COUNT] = count;
  const int written = launch.kept_ids ? min(count, launch.kept_width) : 0;
  if (sorted < written) sorted = sort_best(Strips::of(kAdjusted), written, kAnyFinite);
#pragma unroll 1
  for (int index = threadIdx.x; index < written; index += kThreads)
    launch.kept_ids[static_cast<i64>(row.place) * launch.kept_width + index] = id_of(scratch.list[index]);
  return sorted;
}

DEVICE_CALL void write_entropy(const Launch& launch) {
  float entropy = row.raw_entropy;
  if (row.score_flags & Flag::PROCESSED) {
    const Softmax softmax = Scored::of_row().softmax;
    const Mass moment = sum_kept([&](float value, int) { return to_mass(-moment_of(softmax.bits(value))); });
    entropy = softmax.log_sum + kLn2 * from_mass(moment) / from_mass(row.kept.mass);
  }
  if (threadIdx.x == 0) scores_at(launch, row.place)[ScoreColumn::ENTROPY] = __float_as_int(entropy);
}

// Writes what does not depend on the token. `sorted` is how many of the adjusted row's best tokens the list holds;
// it returns the same for the row that the logprobs are about.
DEVICE int write_row_scores(const Launch& launch, int sorted) {
  if (row.score_flags & Flag::ENTROPY) write_entropy(launch);
  if (row.score_flags & Flag::KEPT_IDS) sorted = write_kept_set(launch, sorted);
  const View view = row.score_flags & Flag::PROCESSED ? kAdjusted : kRaw;
  if (view == kRaw && row.plan.adjusted) sorted = 0;
  // A few more cost next to nothing, and usually hold the drawn token's rank too.
  const int num_top = min(row.header.num_top, launch.num_top);
  if (sorted < num_top) sorted = sort_best(Strips::of(view), max(num_top, 24), kAnyFinite);

  const int named_at = ScoreColumn::TOP + 2 * launch.num_top,
            num_named = min(row.header.num_named, launch.scores_width - named_at);
  const int first = kThreads - 1 - threadIdx.x;  // warp 0 has the token to see to
  if (first >= max(max(num_top, num_named), 1)) return sorted;
  const Scored scored = Scored::of_row();
  int* out = scores_at(launch, row.place);
  if (first == 0) out[ScoreColumn::NAMED_AT] = named_at;
#pragma unroll 1
  for (int index = first; index < num_top; index += kThreads) {
    out[ScoreColumn::TOP + 2 * index] = index < sorted ? id_of(scratch.list[index]) : -1;
    out[ScoreColumn::TOP + 2 * index + 1] =
        __float_as_int(index < sorted ? scored.logprob(scratch.list[index]) : -INFINITY);
  }
#pragma unroll 1
  for (int index = first; index < num_named; index += kThreads)
    out[named_at + index] = __float_as_int(scored.logprob(scored.key_of(row.record[row.header.named_at + index])));
  return sorted;
}

// Fills in `pick`, which is in shared memory and holds its token, by thread 0. `sorted` is from write_row_scores().
DEVICE_CALL void score_pick(Pick& pick, int sorted) {
  const int flags = row.score_flags, token = pick.token;
  const Scored scored = Scored::of_row();
  const Key key = scored.key_of(token);
  // Relaxed acceptance can emit a draft that is not a greedy row's best token.
  if (threadIdx.x == 0) pick.logprob = flags & Flag::PROCESSED && row.plan.greedy ? 0 : scored.logprob(key);
  if (flags & Flag::LOGPROBS) {
    u32 ahead = 0;
    if (!sorted || key < scratch.list[sorted - 1]) {
      ahead = count_reaching(Strips::of(scored.view), key + 1);
    } else if (is_warp(0)) {
#pragma unroll 1
      for (int index = lane(); index < sorted; index += 32) ahead += scratch.list[index] > key;
      ahead = Sum::in_warp(ahead);
    }
    if (threadIdx.x == 0) pick.rank = 1 + ahead;
  }
  if (flags & Flag::RAW_LOGPROB) {
    const Softmax raw =
        row.raw.inverse_temperature == 1 ? row.raw : softmax_by_pass(row.logits, row.dtype, row.span, 1);
    if (threadIdx.x == 0) pick.raw_logprob = raw.logprob(value_at(kRaw, token));
  }
}

}  // namespace trt_sampler
