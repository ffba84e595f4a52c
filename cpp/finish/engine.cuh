// The results of Mode::ENGINE, in an engine's layout. trt_sampler/backends/reference/engine.py is the specification.

// Split logprobs have the first column of all rows ahead of the other columns.
DEVICE void write_engine_score(const Engine& out, int logits_row, int column, int id, float score) {
  i64 at = static_cast<i64>(logits_row) * out.logprobs_width + column;
  if (out.splits_logprobs) at = column ? shared_launch().logits.num_rows + at - logits_row - 1 : logits_row;
  out.logprob_ids[at] = id, out.logprobs[at] = out.splits_logprobs ? fmaxf(score, -FLT_MAX) : score;
}

// For a row that has no distribution to report. Its ids are distinct and valid all the same.
DEVICE_CALL void blank_engine_scores(const Launch& launch) {
  const Engine& out = launch.engine;
  if (!out.logprobs || row().logits_row < 0) return;
  FOR_BLOCK (column, out.logprobs_width)
    write_engine_score(out, row().logits_row, column, column % launch.table.vocab_size, -INFINITY);
  if (threadIdx.x == 0) out.ranks[row().logits_row] = 0;
}

// A token's logprob, or with Score::LOGITS its logit.
DEVICE float engine_score(const Scored& scored, Key key) {
  if (!(row().score_flags & Score::LOGITS)) return scored.logprob(key);
  if (scored.view == kRaw) return value_of(key);
  return key >= scored.floor ? __fdiv_rn(value_of(key), parameters<Temperature>().temperature) : -INFINITY;
}

// Where a row has too few finite logits for its columns, the lowest of the other ids follow them.
DEVICE_CALL void fill_with_banned_ids(const Engine& out, View view, u32 written, u32 count) {
#pragma unroll 1
  for (u32 first = 0; first < count; first += kThreads) {
    const u32 id = first + threadIdx.x, is_banned = id < count && value_at(view, id) == -INFINITY;
    u32 total;
    const u32 index = written + block_exclusive_sum(is_banned, total);
    if (is_banned && index < count) write_engine_score(out, row().logits_row, 1 + index, id, -INFINITY);
    written += total;
  }
}

// The columns after the first: the request's named ids if it has any, and else the best tokens. Returns `sorted`.
DEVICE int write_engine_columns(const Launch& launch, int sorted) {
  const Engine& out = launch.engine;
  const Scores& wanted = parameters<Scores>();
  const int width = out.logprobs_width - 1, num_named = min(wanted.num_named, width);
  const int num_top = num_named > 0 ? 0 : min(wanted.num_top, width);
  sorted = sort_best_scored(num_top, sorted);
  const Scored scored = Scored::of_row();
#pragma unroll 1
  for (int index = kThreads - 1 - threadIdx.x; index < width; index += kThreads) {  // warp 0 has the token to see to
    Key key = make_key(-INFINITY, 0);
    if (index < num_named) {
      key = scored.key_of(__ldg(items(wanted.named_ids) + index));
    } else if (index < num_top) {
      if (index >= sorted) continue;
      key = scratch().list[index];
    }
    write_engine_score(out, row().logits_row, 1 + index, id_of(key), engine_score(scored, key));
  }
  if (UNLIKELY(sorted < num_top)) fill_with_banned_ids(out, scored.view, sorted, num_top);
  return sorted;
}

// An engine's rank counts the token's ties too.
DEVICE void score_engine_pick(Pick& pick, int sorted) {
  const Scored scored = Scored::of_row();
  const Key key = scored.key_of(pick.token);
  const u32 rank = count_scored(scored.view, max(max(floor_at(key >> 32), scored.floor), kAnyFinite), sorted);
  if (threadIdx.x == 0)
    pick.logprob = engine_score(scored, key), pick.rank = row().span.holds(pick.token) ? rank : row().span.end + 1;
}

// The kept ids in ascending order, or a bit for each token where they are too many. It uses the list.
DEVICE_CALL void write_engine_kept_set(const Launch& launch) {
  const Engine& out = launch.engine;
  const int count = count_kept();
  const i64 place = row().place;
  if (threadIdx.x == 0) out.kept_counts[place] = count;
  if (count > out.kept_width) {
    const int bytes = (launch.table.vocab_size + kVector - 1) / kVector;
    FOR_BLOCK (byte, bytes)
      out.kept_masks[place * bytes + byte] =
          Reader(kAdjusted).eight(byte * kVector).reaching(row().kept.floor, byte * kVector);
    return;
  }
  if (!row().kept.count) list_afresh(Strips::of(kAdjusted), row().kept.floor);
  __syncthreads();  // the list has been read
  FOR_BLOCK (index, count) scratch().list[index] = make_key(0.f, id_of(scratch().list[index]));
  __syncthreads();
  sort_list(count);
  FOR_BLOCK (index, count) out.kept_ids[place * out.kept_width + index] = id_of(scratch().list[index]);
}

// Brings back the best tokens that a late filter has dropped.
DEVICE void lift_ceiling() {
  update_shared([&] { row().ceiling = row().kept.sorted = 0, row().tops[kAdjusted] = ordered(row().raw.top); });
}

// Scores `row().verdict`, whose draft counts too if it `may_pass`.
DEVICE_CALL void score_for_engine(const Launch& launch, bool may_pass) {
  if (keeps_whole_row(launch, row().score_flags)) set_kept(kAnyFinite, row().whole_mass);
  if (row().score_flags & Score::KEPT_IDS) write_engine_kept_set(launch);
  if (!(row().score_flags & Score::LOGPROBS)) return;
  if (UNLIKELY(row().score_flags & Score::ADJUSTED && row().ceiling)) lift_ceiling();
  const int sorted = write_engine_columns(launch, row().score_flags & Score::KEPT_IDS ? 0 : row().kept.sorted);
#pragma unroll 1
  for (int index = 0; index <= may_pass; ++index) score_engine_pick(row().verdict.pick(index), sorted);
  if (threadIdx.x) return;
  write_engine_score(launch.engine, row().logits_row, 0, row().verdict.own.token, row().verdict.own.logprob);
  launch.engine.ranks[row().logits_row] = row().verdict.own.rank;
}

// By one thread: the token that this node emits. A row that failed emits token 0, since an engine cannot go without.
DEVICE void emit_to_engine(const Launch& launch, int node, int depth, const Pick& pick, int error, bool is_draft) {
  const Engine& out = launch.engine;
  const int place = row().place - row().node + depth, logits_row = row().logits_row - row().node + node;
  out.tokens[place] = pick.token;
  if (out.row_tokens) {
    out.row_tokens[logits_row] = pick.token;
    if (depth < out.emitted_width) out.emitted_rows[row().entry * out.emitted_width + depth] = logits_row;
  }
  if (error) {
    atomicAdd(out.failures + error, 1);
    if (out.kept_counts) out.kept_counts[place] = 1, out.kept_ids[static_cast<i64>(place) * out.kept_width] = 0;
  } else if (out.logprobs && is_draft) {  // only now is it known which pick the node emits
    write_engine_score(out, logits_row, 0, pick.token, pick.logprob), out.ranks[logits_row] = pick.rank;
  }
}

// By one thread, after the entry's `count` tokens.
DEVICE void close_for_engine(const Launch& launch, int count, int error) {
  const Engine& out = launch.engine;
  out.errors[row().entry] = error;
  out.counts[row().entry] = count, out.rejected[row().entry] = count ? max(row().num_rows - count, 0) : 0;
#pragma unroll 1
  for (int depth = count; depth < launch.batch.nodes; ++depth) {
    const int place = row().place - row().node + depth;
    out.tokens[place] = depth ? -1 : 0;
    if (out.kept_counts) out.kept_counts[place] = 0;
    if (depth < out.emitted_width) out.emitted_rows[row().entry * out.emitted_width + depth] = -1;
  }
}
