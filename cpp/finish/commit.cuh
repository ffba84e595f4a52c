// Committing: the last node of an entry to finish follows the verdicts, appends the tokens and writes the outputs.

DEVICE void set_progress(int* record, int length, int finish) {
  Header& header = *reinterpret_cast<Header*>(record);
  header.length = length, header.finish = finish;
}

// The commit changes the slot's table of counts, in which other warps may still be looking up a token.
DEVICE void await_lookups() {
  if (UNLIKELY(row().plan.has_table)) __syncthreads();
}

// The commit of an entry with one node, by one warp, after await_lookups().
DEVICE void commit_alone(const Launch& launch, int token, int finish, int error) {
  int* const record = row().record;
  const int length = row().header.length;
  int* const tokens = items(row().header.tokens);
  if ((record != nullptr) & (lane() == 0)) tokens[length] = token, set_progress(record, length + !error, finish);
  Outcome{!error | is_engine(launch), token, finish, error}.write_all(launch);
  if (UNLIKELY(needs_closing(launch, error)) && lane() == 0) close_for_engine(launch, 1, error);
  if (UNLIKELY(row().plan.has_table & !finish) && lane() == 0) count_emitted(launch, 0, token);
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

  const bool emits = !mine.error || is_engine(launch);
  if (emits) {
    if (row().record) items(row().header.tokens)[row().header.length + depth] = pick.token;
    write_for_entry(launch, Outputs::kTokens, depth, pick.token);
    write_for_entry(launch, Outputs::kRowTokens, node, pick.token);
    if (depth < launch.out.num_depths)
      write_for_entry(launch, Outputs::kNodes, depth, is_engine(launch) ? scores_row(launch, node) : node);
    if (node < stop && row().score_flags && !mine.error)  // the node has written the scores of its own pick
      FOR_UNROLLED (index, Outputs::kPickValues) write_pick_value(launch, pick, node, index);
  }
  if (node != last) return;
  if (row().record) set_progress(row().record, row().header.length + depth + emits, pick.finish);
  const Outcome outcome{depth + emits, emits ? pick.token : depth ? leading.token : 0, pick.finish, mine.error};
  FOR_UNROLLED (which, Outputs::kTokens) write_for_entry(launch, which, 0, outcome.value_for(which));
  if (needs_closing(launch, mine.error)) close_for_engine(launch, depth + 1, mine.error);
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
  } else if (await_lookups(), is_warp(0)) {
    __syncwarp();
    const Verdict& verdict = row().verdict;
    commit_alone(launch, verdict.own.token, verdict.own.finish, verdict.error);
  }
}
