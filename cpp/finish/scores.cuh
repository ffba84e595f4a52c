// Logprobs, ranks and entropy. trt_sampler/backends/reference/scores.py is the specification.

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

  // The token's logprob, or with Score::LOGITS its logit.
  DEVICE float score(Key key) const {
    if (key < floor) return -INFINITY;
    if (LIKELY(!(row().score_flags & Score::LOGITS))) return softmax.logprob(value_of(key));
    return view == kRaw ? value_of(key) : __fdiv_rn(value_of(key), parameters<Temperature>().temperature);
  }
  DEVICE Key key_of(int id) const { return make_key(value_at(view, id), id); }
};

DEVICE_CALL void write_entropy(const Launch& launch) {
  const float entropy =
      row().score_flags & Score::PROCESSED ? entropy_of(row().kept.mass, kept_moment()) : row().raw_entropy;
  if (threadIdx.x == 0) write(launch.out.entropy, row().place, 0, entropy);
}

// Makes the list hold the best `count` tokens, or all that are finite, of the row that the logprobs are about. `sorted`
// is how many of the adjusted row's best it holds now. Returns how many it then holds.
DEVICE int sort_best_scored(int count, int sorted) {
  const View view = scored_view();
  if (view == kRaw && is_adjusted()) sorted = 0;
  // A few more cost next to nothing, and usually hold the drawn token's rank too.
  return sorted < count ? sort_best(Strips::of(view), max(count, 24), kAnyFinite) : sorted;
}

// For an engine's row that has no distribution to report. Its ids are distinct and valid all the same.
DEVICE_CALL void write_blank_scores(const Launch& launch) {
  if (!launch.out.of_pick[Outputs::kId].data || row().logits_row < 0) return;
  FOR_BLOCK (column, launch.out.num_top)
    write_column(launch, launch.out.top, column, (1 + column) % launch.table.vocab_size, -INFINITY);
  if (threadIdx.x < Outputs::kPickValues) write_pick_value(launch, {0, 0, -INFINITY}, row().node, threadIdx.x);
}

// Where an engine's row has too few finite logits for its columns, the lowest of the other ids follow them.
DEVICE_CALL void fill_with_banned_ids(const Launch& launch, u32 written, u32 count) {
#pragma unroll 1
  for (u32 first = 0; first < count; first += kThreads) {
    const u32 id = first + threadIdx.x, is_banned = id < count && value_at(scored_view(), id) == -INFINITY;
    u32 total;
    const u32 index = written + block_exclusive_sum(is_banned, total);
    if (is_banned && index < count) write_column(launch, launch.out.top, index, id, -INFINITY);
    written += total;
  }
}

// Writes what does not depend on the token. It takes and returns `sorted` as sort_best_scored() does. An engine has one
// set of columns, for the request's named ids if it has any, and pads it with id 0.
DEVICE int write_row_scores(const Launch& launch, int sorted) {
  const Outputs& out = launch.out;
  if (UNLIKELY(keeps_whole_row(launch, row().score_flags))) set_kept(kAnyFinite, row().whole_mass), sorted = 0;
  if (row().score_flags & Score::ENTROPY) write_entropy(launch);
  if (row().score_flags & Score::KEPT_IDS) sorted = write_kept_set(launch, sorted);
  if (UNLIKELY(row().score_flags & Score::ADJUSTED && row().ceiling))  // they take in what a late filter has dropped
    update_shared([] { row().ceiling = 0, row().tops[kAdjusted] = ordered(row().raw.top); }), sorted = 0;
  const Scores& wanted = parameters<Scores>();
  const bool pads = is_engine(launch);
  const int num_named = min(max(wanted.num_named, 0), out.num_named);
  const int num_top = pads && num_named > 0 ? 0 : min(wanted.num_top, out.num_top), end = pads ? out.num_top : num_top;
  sorted = sort_best_scored(num_top, sorted);
  if (UNLIKELY(pads && sorted < num_top)) fill_with_banned_ids(launch, sorted, num_top);

  const int first = kThreads - 1 - threadIdx.x;  // warp 0 has the token to see to
  if (first >= max(end + num_named, 1)) return sorted;
  const Scored scored = Scored::of_row();
  if (first == 0) write(out.named_at, row().place, 0, ScoreColumn::TOP + 2 * out.num_top);
#pragma unroll 1
  for (int index = first; index < end + num_named; index += kThreads) {
    const bool is_named = index >= end, is_listed = index < min(num_top, sorted);
    if (pads && !is_named && !is_listed && index < max(num_top, num_named)) continue;  // others write it
    const Key key = UNLIKELY(is_named) ? scored.key_of(__ldg(items(wanted.named_ids) + index - end))
                    : is_listed        ? scratch().list[index]
                                       : make_key(-INFINITY, pads ? 0 : -1);
    write_column(launch, is_named ? out.named : out.top, is_named ? index - end : index, id_of(key), scored.score(key));
  }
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
DEVICE void score_pick(const Launch& launch, Pick& pick, int sorted) {
  const int flags = row().score_flags, token = pick.token;
  const Scored scored = Scored::of_row();
  const Key key = scored.key_of(token);
  // Relaxed acceptance can emit a draft that is not a greedy row's best token.
  if (threadIdx.x == 0)
    pick.logprob = flags & Score::PROCESSED && row().plan.greedy && !is_engine(launch) ? 0 : scored.score(key);
  if (flags & Score::LOGPROBS) {  // an engine's rank counts the token's ties too
    const Key least = is_engine(launch) ? max(max(floor_at(key >> 32), scored.floor), kAnyFinite) : key + 1;
    const u32 count = count_scored(scored.view, least, sorted);
    if (threadIdx.x == 0)
      pick.rank = !is_engine(launch) ? 1 + count : row().span.holds(token) ? count : row().span.end + 1;
  }
  if (flags & Score::RAW_LOGPROB) {
    const Softmax raw =
        row().raw.inverse_temperature == 1 ? row().raw : softmax_by_pass(row().logits, row().dtype, row().span, 1);
    if (threadIdx.x == 0) pick.raw_logprob = raw.logprob(value_at(kRaw, token));
  }
}
