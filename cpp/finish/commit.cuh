// Committing: the last node of an entry to finish follows the verdicts, appends the tokens and writes the outputs.

DEVICE void set_status(const Launch& launch, int which, int entry, int value) {
  if (launch.out.status) launch.out.status[static_cast<i64>(which) * launch.out.status_stride + entry] = value;
}

// An entry's outputs, but for its scores. It reads all that it needs at once, since no read can pass a store.
struct EntryOutputs {
  int entry, nodes;
  int *new_token, *status, *beams;  // this lane's, or null
  int *accepted_tokens, *accepted_nodes;

  static DEVICE EntryOutputs of_row(const Launch& launch) {
    const i64 entry = row().entry, index = lane();
    int *const tokens = launch.out.new_tokens, *const status = launch.out.status, *const beams = launch.out.beams;
    const i64 in_status = index * launch.out.status_stride + entry;
    return {row().entry,
            launch.batch.nodes,
            index == 0 ? tokens + entry : nullptr,
            (status != nullptr) & (index < kStatusRows) ? status + in_status : nullptr,
            (beams != nullptr) & (index < kBeamColumns) ? beams + entry * kBeamColumns + index : nullptr,
            launch.out.accepted_tokens,
            launch.out.accepted_nodes};
  }

  // By one warp: for one token, or with a count of 0 for none.
  DEVICE void write(int count, int token, int finish, int error) const {
    const int index = lane();
    if (new_token) *new_token = token;
    if (status)
      *status = index == StatusRow::COUNT    ? count
                : index == StatusRow::FINISH ? finish
                : index == StatusRow::ERROR  ? error
                                             : 0;
    if (beams) *beams = 0;
    if (!accepted_tokens && !accepted_nodes) return;
#pragma unroll 1
    for (int node = index; node < nodes; node += 32) {
      if (accepted_tokens) accepted_tokens[entry * nodes + node] = node < count ? token : -1;
      if (accepted_nodes) accepted_nodes[entry * nodes + node] = node < count ? 0 : -1;
    }
  }
};

DEVICE void set_progress(int* record, int length, int finish) {
  Header& header = *reinterpret_cast<Header*>(record);
  header.length = length, header.finish = finish;
}

// The commit of an entry with one node, by one warp.
DEVICE void commit_alone(const Launch& launch, int token, int finish, int error) {
  if (is_mode<Mode::ENGINE>(launch)) {
    if (lane() == 0) emit_to_engine(launch, 0, 0, {token}, error, false), close_for_engine(launch, 1, error);
    return;
  }
  const EntryOutputs outputs = EntryOutputs::of_row(launch);
  int* const record = row().record;
  const int length = row().header.length;
  int* const tokens = items(row().header.tokens);
  if ((record != nullptr) & (lane() == 0)) tokens[length] = token, set_progress(record, length + !error, finish);
  outputs.write(!error, token, finish, error);
  if (UNLIKELY(row().plan.has_table & !finish) && lane() == 0) count_emitted(launch, 0, token);
}

DEVICE void write_pick_scores(const Launch& launch, const Pick& pick, int place) {
  int* scores = scores_at(launch, place);
  scores[ScoreColumn::LOGPROB] = __float_as_int(pick.logprob);
  scores[ScoreColumn::RAW_LOGPROB] = __float_as_int(pick.raw_logprob);
  scores[ScoreColumn::RANK] = pick.rank;
}

// Counts this block as finished, and tells the last of `expected` so. That one sees all that the others wrote.
DEVICE bool arrives_last(int& arrivals, int expected) {
  __syncthreads();  // the whole block's writes come before the release
  bool last = false;
  if (threadIdx.x == 0) {
    int before;
    asm volatile("atom.acq_rel.gpu.add.s32 %0, [%1], 1;" : "=r"(before) : "l"(&arrivals) : "memory");
    last = before >= expected - 1;
    if (last) arrivals = 0;
  }
  return __syncthreads_or(last);
}

// Emits the longest path on which each node's token is the next node's draft. A thread takes each node.
DEVICE void commit_path(const Launch& launch) {
  const int node = threadIdx.x;
  const bool is_node = node < launch.batch.nodes && row().depths[node] >= 0;
  const int depth = is_node ? row().depths[node] : 0, parent = depth ? row().parents[node] : 0;
  const auto read = [&](int index) {  // other blocks wrote it, so it must not come from this SM's cache
    Verdict verdict;
    FOR_UNROLLED (i, sizeof(Verdict) / sizeof(int4))
      reinterpret_cast<int4*>(&verdict)[i] =
          __ldcg(reinterpret_cast<const int4*>(verdicts_of(launch, row().slot) + index) + i);
    return verdict;
  };
  const Verdict mine = is_node ? read(node) : Verdict{}, before = is_node ? read(parent) : Verdict{};

  // Under block verification the last node that can stop does, and those before it pass their drafts.
  const bool by_block = row().num_proposed || row().rule == Acceptance::BLOCK;
  const int stop = by_block ? block_reduce<Max>(mine.can_stop ? threadIdx.x : 0u) : 0;
  if (is_node) ratios_of(launch, row().slot)[node] = 0;  // see block_weight()
  const Pick pick = node < stop ? mine.draft : mine.own, leading = parent < stop ? before.draft : before.own;
  bool* follows = scratch().follows;
  if (is_node) follows[node] = !before.error && !leading.finish && leading.token == row().drafts[node];
  __syncthreads();
  bool reached = is_node;
#pragma unroll 1
  for (int other = depth ? node : 0; other; other = row().parents[other]) reached &= follows[other];
  const int last =
      kMaxNodes - 1 -
      block_reduce<Max>(reached ? static_cast<u32>(depth * kMaxNodes + kMaxNodes - 1 - node) : 0u) % kMaxNodes;
  if (!reached) return;
  int ancestor = last;
#pragma unroll 1
  while (row().depths[ancestor] > depth) ancestor = row().parents[ancestor];
  if (ancestor != node) return;

  if (is_mode<Mode::ENGINE>(launch)) {
    emit_to_engine(launch, node, depth, pick, mine.error, node < stop);
    if (node == last) close_for_engine(launch, depth + 1, mine.error);
    return;
  }
  const int first_place = row().place - row().node;
  if (!mine.error) {
    items(row().header.tokens)[row().header.length + depth] = pick.token;
    if (launch.out.accepted_tokens) launch.out.accepted_tokens[first_place + depth] = pick.token;
    if (launch.out.accepted_nodes) launch.out.accepted_nodes[first_place + depth] = node;
    if (row().score_flags) write_pick_scores(launch, pick, first_place + node);
  }
  if (node != last) return;
  set_progress(row().record, row().header.length + depth + !mine.error, pick.finish);
  launch.out.new_tokens[row().entry] = !mine.error ? pick.token : depth ? leading.token : 0;
  set_status(launch, StatusRow::COUNT, row().entry, depth + !mine.error);
  set_status(launch, StatusRow::FINISH, row().entry, pick.finish);
  set_status(launch, StatusRow::ERROR, row().entry, mine.error);
  if (row().plan.has_table && !pick.finish) count_emitted(launch, node, pick.token);
}

// Commits `row().verdict`, which thread 0 has written. With several nodes, clear_node_outputs() has come first.
DEVICE void commit(const Launch& launch, bool has_other_nodes) {
  if (has_other_nodes) {
    if (threadIdx.x == 0) verdicts_of(launch, row().slot)[row().node] = row().verdict;
    // A record has a count of its own, which its next request starts afresh.
    int& arrivals =
        has_tensor_params(launch) ? arrivals_of(launch, row().slot) : header_of(launch, row().slot).arrivals;
    if (arrives_last(arrivals, row().num_active)) commit_path(launch);
  } else if (is_warp(0)) {
    __syncwarp();
    const Verdict& verdict = row().verdict;
    commit_alone(launch, verdict.own.token, verdict.own.finish, verdict.error);
    if (lane() == 0 && row().score_flags && !verdict.error && !is_mode<Mode::ENGINE>(launch))
      write_pick_scores(launch, verdict.own, row().place);
  }
}
