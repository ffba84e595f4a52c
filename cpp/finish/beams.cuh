// Beam search. trt_sampler/backends/reference/beams.py is the specification.
//
// Idea: each beam's block writes its row's best candidates, sorted. The last to finish merges them, reading each
//       row only as deep as it keeps contributing, and then moves the request on.
// Cost: parents go into a table. Tokens are copied only for settings that read them, and then only from where the
//       beams differ.

constexpr int kBeamsPerThread = kMaxBeams / kThreads;
constexpr int kCandidateBits = 11;  // of a candidate's index within its row

DEVICE const Beams& search() { return parameters<Beams>(); }

// The entries of one request.
struct BeamGroup {
  const Launch& launch;
  int first_entry;

  DEVICE int slot(int beam) const { return launch.batch.slots[first_entry + beam]; }
  DEVICE int step() const { return row().header.length - row().header.prompt_length; }
  DEVICE int width() const { return items(search().widths)[min(step(), search().num_widths - 1)]; }

  // Other blocks wrote these, so they must not come from this SM's cache.
  DEVICE BeamCandidate candidate(int beam, int index) const {
    const int* words = reinterpret_cast<const int*>(beam_candidates_of(launch, slot(beam)) + index);
    const int copy[] = {__ldcg(words), __ldcg(words + 1), __ldcg(words + 2)};
    BeamCandidate candidate;
    memcpy(&candidate, copy, sizeof candidate);
    return candidate;
  }
  DEVICE BeamCandidate candidate(Key key) const {
    return candidate(parent_of(key), id_of(key) & ((1 << kCandidateBits) - 1));
  }

  static DEVICE int parent_of(Key key) { return id_of(key) >> kCandidateBits; }
  static DEVICE float priority(float cumulative, int beam) {
    return cumulative + __fmul_rn(search().diversity_rate, beam);
  }
  static DEVICE Key key_of(const BeamCandidate& candidate, int beam, int index) {
    return make_key(priority(candidate.cumulative, beam), beam << kCandidateBits | index);
  }
};

// Writes this row's candidates, and returns how many there are.
DEVICE int offer_candidates(const Launch& launch, int width) {
  const int wanted = width + row().header.num_stops;  // enough that `width` of them go on
  const int sorted = sort_best(Strips::of(kAdjusted), wanted, kAnyFinite);
  const Softmax raw = row().raw;
  u32 count = 0;
  FOR_BLOCK (index, min(sorted, wanted)) {
    const int token = id_of(scratch().list[index]);
    const float value = value_of(scratch().list[index]);
    const float cumulative = (row().plan.shifted || row().processed ? value : raw.logprob(value)) + search().cumulative;
    const float logprob = raw.logprob(row().plan.adjusted ? value_at(kRaw, token) : value);
    beam_candidates_of(launch, row().slot)[index] = {cumulative, logprob, token, finish_reason(token)};
    if (isfinite(BeamGroup::priority(cumulative, row().header.sample))) count = index + 1;
  }
  count = block_reduce<Max>(count);
  if (row().score_flags) write_row_scores(launch, sorted);
  return count;
}

// Sorts the request's best `width` candidates into the list, and returns how many there are.
DEVICE_CALL int merge_candidates(BeamGroup group, int width, bool running_only) {
  auto& [taken, offered, open] = scratch().beams;
  const int beams = search().num_beams;
  FOR_BLOCK (beam, beams) taken[beam] = 0;
  int count = 0;
  Key floor = 0;
  while (true) {
    update_shared([&] { scratch().num_picked = 0, scratch().num_listed = count; });
    FOR_BLOCK (beam, beams)
      if (taken[beam] < offered[beam] &&
          (!floor || BeamGroup::key_of(group.candidate(beam, taken[beam]), beam, taken[beam]) > floor))
        open[atomicAdd(&scratch().num_picked, 1)] = beam;
    __syncthreads();
    const int num_open = scratch().num_picked;
    if (!num_open) return count;
    const int depth = min((kListCapacity - count) / num_open, width + row().header.num_stops);
    FOR_BLOCK (item, num_open * depth) {
      const int beam = open[item / depth], index = taken[beam] + item % depth;
      if (index >= offered[beam]) continue;
      const BeamCandidate candidate = group.candidate(beam, index);
      const Key key = BeamGroup::key_of(candidate, beam, index);
      if (key > floor && isfinite(value_of(key)) && !(running_only && candidate.finish))
        scratch().list[atomicAdd(&scratch().num_listed, 1)] = key;
    }
    __syncthreads();
    FOR_BLOCK (item, num_open) taken[open[item]] += depth;
    const int listed = scratch().num_listed;
    sort_list(listed);
    count = min(listed, width);
    if (count == width) floor = scratch().list[count - 1];
  }
}

DEVICE_CALL float beam_score(float cumulative, int length) {
  return cumulative / powf(length, search().length_penalty);
}

struct Hypotheses {
  int count;
  float worst;
};

// Adds this step's finished scores, NaN where there is none, to those that the first slot keeps. Uses the list.
DEVICE Hypotheses update_hypotheses(BeamGroup group, const float (&ended)[kBeamsPerThread], bool any_ended) {
  int* record = record_of(group.launch, group.slot(0));
  Beams& first = parameters<Beams>(record);
  float* scores = items(search().hypotheses, record);
  const int before = first.num_hypotheses;
  if (!any_ended) return {before, before ? scores[before - 1] : 0};
  update_shared([&] { scratch().num_listed = before; });
  FOR_UNROLLED (i, kBeamsPerThread) {
    const int index = threadIdx.x + i * kThreads;
    if (index < before) scratch().list[index] = make_key(scores[index], index);
    if (!isnan(ended[i])) scratch().list[atomicAdd(&scratch().num_listed, 1)] = make_key(ended[i], kMaxBeams + index);
  }
  __syncthreads();
  const int listed = scratch().num_listed, count = min(listed, search().num_beams);
  sort_list(listed);
  FOR_BLOCK (index, count) scores[index] = value_of(scratch().list[index]);
  if (threadIdx.x == 0) first.num_hypotheses = count;
  return {count, value_of(scratch().list[count - 1])};
}

DEVICE int search_finish_reason(int running, float best_running, Hypotheses hypotheses, int length) {
  const Header& header = row().header;
  const int longest = header.max_length - header.prompt_length;
  const int reason = length == longest ? FinishReason::LENGTH : FinishReason::END_ID;
  if (!running) return hypotheses.count ? reason : FinishReason::ERROR;
  if (hypotheses.count < search().num_beams) return 0;
  if (search().early_stopping == EarlyStopping::NEVER && search().length_penalty > 0) length = longest;
  return search().early_stopping == EarlyStopping::WHEN_FULL || beam_score(best_running, length) <= hypotheses.worst
             ? reason
             : 0;
}

// Gives each slot the tokens of its parent, `scratch().beams.chosen`. Returns where the beams now start to differ.
DEVICE int inherit_tokens(BeamGroup group) {
  const Header& header = row().header;
  const int from = max(search().agreed, header.length - header.lookback), beams = search().num_beams;
  if (from >= header.length) return search().agreed;
  constexpr int kEach = 4;
  const int columns = kEach * kThreads / beams;
  const auto tokens_of = [&](int beam) { return items(header.tokens, record_of(group.launch, group.slot(beam))); };
  u32 differing = 0;  // positions from the first difference to the end
#pragma unroll 1
  for (int first = from; first < header.length; first += columns) {
    int tokens[kEach];
    FOR_UNROLLED (i, kEach) {
      const int item = threadIdx.x + i * kThreads, beam = item / columns, position = first + item % columns;
      tokens[i] = -1;
      if (beam >= beams || position >= header.length) continue;
      tokens[i] = __ldcg(tokens_of(scratch().beams.chosen[beam]) + position);
      if (tokens[i] != __ldcg(tokens_of(scratch().beams.chosen[0]) + position))
        differing = max(differing, header.length - position);
    }
    __syncthreads();  // a slot is both a parent and a child
    FOR_UNROLLED (i, kEach) {
      const int item = threadIdx.x + i * kThreads;
      if (tokens[i] >= 0) tokens_of(item / columns)[first + item % columns] = tokens[i];
    }
  }
  differing = block_reduce<Max>(differing);
  return from == search().agreed ? header.length - differing : search().agreed;
}

// Reports the candidates among the list's first `count` that finish, and gives their scores. Returns whether any do.
DEVICE bool report_ended(BeamGroup group, int count, float (&scores)[kBeamsPerThread]) {
  bool any = false;
  FOR_UNROLLED (i, kBeamsPerThread) {
    const int rank = threadIdx.x + i * kThreads;
    const BeamCandidate ended = rank < count ? group.candidate(scratch().list[rank]) : BeamCandidate{};
    scores[i] = ended.finish ? beam_score(ended.cumulative, group.step() + 1) : NAN;
    any |= ended.finish != 0;
    if (!ended.finish) continue;
    const auto report = [&](int column, auto value) {
      write(group.launch.out.by_entry[Outputs::kBeams], group.first_entry + rank, column, value);
    };
    report(BeamColumn::ENDED_REASON, int(ended.finish)), report(BeamColumn::ENDED_TOKEN, int(ended.token));
    report(BeamColumn::ENDED_PARENT, BeamGroup::parent_of(scratch().list[rank]));
    report(BeamColumn::ENDED_CUMULATIVE, ended.cumulative), report(BeamColumn::ENDED_LOGPROB, ended.logprob);
    report(BeamColumn::ENDED_SCORE, scores[i]);
  }
  return __syncthreads_or(any);
}

DEVICE_CALL void advance_beams(BeamGroup group, int width) {
  const Launch& launch = group.launch;
  const int beams = search().num_beams;
  FOR_BLOCK (beam, beams)
    scratch().beams.offered[beam] = __ldcg(&verdicts_of(launch, group.slot(beam))->num_candidates);
  int running = merge_candidates(group, width, false);
  float ended[kBeamsPerThread];
  const bool any_ended = report_ended(group, running, ended);
  if (any_ended) running = merge_candidates(group, width, true);

  BeamCandidate next[kBeamsPerThread];
  u32 best = 0;
  FOR_UNROLLED (i, kBeamsPerThread) {
    const int beam = threadIdx.x + i * kThreads;
    next[i] = beam < running ? group.candidate(scratch().list[beam]) : BeamCandidate{-INFINITY};
    // A dead beam follows beam 0, so that every slot holds a whole history when the width grows.
    scratch().beams.chosen[beam] = beam < running ? BeamGroup::parent_of(scratch().list[beam]) : 0;
    best = max(best, ordered(next[i].cumulative));
  }
  const float best_running = unordered(block_reduce<Max>(best));
  const int finish =
      search_finish_reason(running, best_running, update_hypotheses(group, ended, any_ended), group.step() + 1);
  const int agreed = inherit_tokens(group);

  FOR_UNROLLED (i, kBeamsPerThread) {
    const int beam = threadIdx.x + i * kThreads, entry = group.first_entry + beam;
    if (beam >= beams) break;
    const int slot = group.slot(beam), parent = beam < running ? scratch().beams.chosen[beam] : kPadToken;
    Header& header = header_of(launch, slot);
    items(row().header.tokens, record_of(launch, slot))[row().header.length] = next[i].token;
    header.length = row().header.length + 1, header.finish = finish;
    beams_of(launch, slot).cumulative = next[i].cumulative, beams_of(launch, slot).agreed = agreed;
    if (launch.table.beam_steps)
      launch.table.beam_parents[static_cast<i64>(slot) * launch.table.beam_steps + group.step()] = parent;
    write(launch.out.by_entry[Outputs::kLastToken], entry, 0, int(next[i].token));
    write(launch.out.by_entry[StatusRow::COUNT], entry, 0, int(finish != FinishReason::ERROR));
    write(launch.out.by_entry[StatusRow::FINISH], entry, 0, finish);
    write(launch.out.by_entry[StatusRow::PARENT], entry, 0, parent);
    write(launch.out.by_entry[Outputs::kBeams], entry, BeamColumn::CUMULATIVE, next[i].cumulative);
    write(launch.out.by_entry[Outputs::kBeams], entry, BeamColumn::LOGPROB, next[i].logprob);
  }
}

DEVICE_CALL void finish_beam_row(const Launch& launch) {
  const int beams = search().num_beams;
  const BeamGroup group{launch, row().entry - row().header.sample};
  bool whole = group.first_entry >= 0 && group.first_entry + beams <= launch.batch.size;
#pragma unroll 1
  for (int beam = threadIdx.x; whole && beam < beams; beam += kThreads)
    whole = is_beam_of_group(launch, launch.batch.slots + group.first_entry, beam, beams);
  if (!__syncthreads_and(whole)) {  // some beam would never arrive
    if (threadIdx.x == 0) write_for_entry(launch, StatusRow::ERROR, 0, RowError::MISPLACED);
    return;
  }

  const int width = group.width();
  int count = 0, error = search().cumulative > -INFINITY ? row().error : 0;
  if (row().plan.streams) {
    error = row().tops[kRaw] >= kOrderedLowest ? streamed_error() : RowError::NOTHING_LEFT;
    if (!error && !(count = offer_candidates(launch, width))) error = RowError::NOTHING_LEFT;
  }
  if (threadIdx.x == 0) {
    verdicts_of(launch, row().slot)->num_candidates = count;
    if (error) write_for_entry(launch, StatusRow::ERROR, 0, error);
  }
  if (arrives_last(header_of(launch, group.slot(0)).arrivals, beams)) advance_beams(group, width);
}
