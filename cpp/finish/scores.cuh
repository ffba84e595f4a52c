// Logprobs, ranks, entropy and the kept set. trt_sampler/backends/reference/scores.py is the specification.

DEVICE int* scores_at(const Launch& launch, int place) {
  return launch.out.scores + static_cast<i64>(place) * launch.out.scores_width;
}

DEVICE View scored_view() { return row().score_flags & (Score::PROCESSED | Score::ADJUSTED) ? kAdjusted : kRaw; }

// The distribution that the request's logprobs are about.
struct Scored {
  View view;
  Softmax softmax;
  Key floor;

  static DEVICE Scored of_row() {
    if (!(row().score_flags & Score::PROCESSED)) return {scored_view(), row().raw, 0};
    return {kAdjusted,
            {row().softmax().top, row().inverse_temperature, logf(from_mass(row().kept.mass))},
            row().kept.floor};
  }

  DEVICE float logprob(Key key) const { return key >= floor ? softmax.logprob(value_of(key)) : -INFINITY; }
  DEVICE Key key_of(int id) const { return make_key(value_at(view, id), id); }
};

DEVICE int count_kept() {
  return row().kept.count ? row().kept.count : count_reaching(Strips::of(kAdjusted), row().kept.floor);
}

// Returns how many of the row's best tokens the list then holds.
DEVICE_CALL int write_kept_set(const Launch& launch, int sorted) {
  const int count = count_kept();
  if (threadIdx.x == 0) scores_at(launch, row().place)[ScoreColumn::KEPT_COUNT] = count;
  const int width = launch.out.kept_ids ? launch.out.kept_width : 0, written = min(count, width);
  if (sorted < written) sorted = sort_best(Strips::of(kAdjusted), written, kAnyFinite);
  FOR_BLOCK (index, width)
    launch.out.kept_ids[static_cast<i64>(row().place) * width + index] =
        index < written ? id_of(scratch().list[index]) : -1;
  return sorted;
}

DEVICE_CALL void write_entropy(const Launch& launch) {
  const float entropy =
      row().score_flags & Score::PROCESSED ? entropy_of(row().kept.mass, kept_moment()) : row().raw_entropy;
  if (threadIdx.x == 0) scores_at(launch, row().place)[ScoreColumn::ENTROPY] = __float_as_int(entropy);
}

// Makes the list hold the best `count` tokens, or all that are finite, of the row that the logprobs are about. `sorted`
// is how many of the adjusted row's best it holds now. Returns how many it then holds.
DEVICE int sort_best_scored(int count, int sorted) {
  const View view = scored_view();
  if (view == kRaw && is_adjusted()) sorted = 0;
  // A few more cost next to nothing, and usually hold the drawn token's rank too.
  return sorted < count ? sort_best(Strips::of(view), max(count, 24), kAnyFinite) : sorted;
}

// Writes what does not depend on the token. It takes and returns `sorted` as sort_best_scored() does.
DEVICE int write_row_scores(const Launch& launch, int sorted) {
  if (row().score_flags & Score::ENTROPY) write_entropy(launch);
  if (row().score_flags & Score::KEPT_IDS) sorted = write_kept_set(launch, sorted);
  const Scores& wanted = parameters<Scores>();
  const int num_top = min(wanted.num_top, launch.out.num_top);
  sorted = sort_best_scored(num_top, sorted);

  const int named_at = ScoreColumn::TOP + 2 * launch.out.num_top,
            num_named = min(wanted.num_named, launch.out.scores_width - named_at);
  const int first = kThreads - 1 - threadIdx.x;  // warp 0 has the token to see to
  if (first >= max(max(num_top, num_named), 1)) return sorted;
  const Scored scored = Scored::of_row();
  int* out = scores_at(launch, row().place);
  if (first == 0) out[ScoreColumn::NAMED_AT] = named_at;
#pragma unroll 1
  for (int index = first; index < num_top; index += kThreads) {
    out[ScoreColumn::TOP + 2 * index] = index < sorted ? id_of(scratch().list[index]) : -1;
    out[ScoreColumn::TOP + 2 * index + 1] =
        __float_as_int(index < sorted ? scored.logprob(scratch().list[index]) : -INFINITY);
  }
#pragma unroll 1
  for (int index = first; index < num_named; index += kThreads)
    out[named_at + index] = __float_as_int(scored.logprob(scored.key_of(items(wanted.named_ids)[index])));
  return sorted;
}

// How many tokens have a key of `least` or more. Warp 0 gets the count. `sorted` is from sort_best_scored().
DEVICE u32 count_scored(View view, Key least, int sorted) {
  if (!sorted || least < scratch().list[sorted - 1]) return count_reaching(Strips::of(view), least);
  if (!is_warp(0)) return 0;
  u32 count = 0;
#pragma unroll 1
  for (int index = lane(); index < sorted; index += 32) count += scratch().list[index] >= least;
  return Sum::in_warp(count);
}

// Fills in `pick`, which is in shared memory and holds its token, by thread 0.
DEVICE void score_pick(Pick& pick, int sorted) {
  const int flags = row().score_flags, token = pick.token;
  const Scored scored = Scored::of_row();
  const Key key = scored.key_of(token);
  // Relaxed acceptance can emit a draft that is not a greedy row's best token.
  if (threadIdx.x == 0) pick.logprob = flags & Score::PROCESSED && row().plan.greedy ? 0 : scored.logprob(key);
  if (flags & Score::LOGPROBS) {
    const u32 ahead = count_scored(scored.view, key + 1, sorted);
    if (threadIdx.x == 0) pick.rank = 1 + ahead;
  }
  if (flags & Score::RAW_LOGPROB) {
    const Softmax raw =
        row().raw.inverse_temperature == 1 ? row().raw : softmax_by_pass(row().logits, row().dtype, row().span, 1);
    if (threadIdx.x == 0) pick.raw_logprob = raw.logprob(value_at(kRaw, token));
  }
}
