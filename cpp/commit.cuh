// Committing: the last node of an entry to finish follows the verdicts, appends the tokens and writes the outputs.
#pragma once

#include "record.cuh"
#include "scores.cuh"

namespace trt_sampler {

DEVICE void set_status(const Launch& launch, int which, int entry, int value) {
  if (launch.status) launch.status[static_cast<i64>(which) * launch.num_entries + entry] = value;
}

// Writes all of an entry's outputs but its scores, by one warp: for one token, or with a count of 0 for none.
DEVICE void write_entry(const Launch& launch, int entry, int count, int token, int finish) {
  const u32 index = lane();
  if (index == 0) launch.new_tokens[entry] = token;
  if (index < kStatusRows) set_status(launch, index, entry, index == StatusRow::COUNT ? count : index == StatusRow::FINISH ? finish : 0);
  if (launch.beams && index < kBeamColumns) launch.beams[static_cast<i64>(entry) * kBeamColumns + index] = 0;
  if (!launch.accepted_tokens && !launch.accepted_nodes) return;
#pragma unroll 1
  for (int node = index; node < launch.nodes; node += 32) {
    if (launch.accepted_tokens) launch.accepted_tokens[entry * launch.nodes + node] = node < count ? token : -1;
    if (launch.accepted_nodes) launch.accepted_nodes[entry * launch.nodes + node] = node < count ? 0 : -1;
  }
}

// The whole commit of an entry with one node and no scores, by one warp.
DEVICE void commit_plainly(const Launch& launch, int token) {
  const int finish = finish_reason_by_warp(token), length = row.header.length;
  if (row.record && lane() == 0) {
    row.record[row.header.tokens_at + length] = token;
    Header& header = *reinterpret_cast<Header*>(row.record);
    header.length = length + 1, header.finish = finish;
  }
  write_entry(launch, row.entry, 1, token, finish);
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

// One thread calls these three. `index` counts the tokens emitted before this one.
DEVICE void emit(const Launch& launch, const Pick& pick, int node, int index) {
  const int first_place = row.place - row.node;
  if (row.record) row.record[row.header.tokens_at + row.header.length + index] = pick.token;
  if (launch.accepted_tokens) launch.accepted_tokens[first_place + index] = pick.token;
  if (launch.accepted_nodes) launch.accepted_nodes[first_place + index] = node;
  if (row.score_flags) {
    int* scores = scores_at(launch, first_place + node);
    scores[ScoreColumn::LOGPROB] = __float_as_int(pick.logprob);
    scores[ScoreColumn::RAW_LOGPROB] = __float_as_int(pick.raw_logprob);
    scores[ScoreColumn::RANK] = pick.rank;
  }
}

DEVICE void close_entry(const Launch& launch, int count, int token, int finish, int error) {
  if (row.record) {
    Header& header = *reinterpret_cast<Header*>(row.record);
    header.length = row.header.length + count, header.finish = finish;
  }
  launch.new_tokens[row.entry] = token;
  set_status(launch, StatusRow::COUNT, row.entry, count);
  if (finish) set_status(launch, StatusRow::FINISH, row.entry, finish);
  if (error) set_status(launch, StatusRow::ERROR, row.entry, error);
}

// Emits the longest path on which each node's token is the next node's draft.
DEVICE void follow_verdicts(const Launch& launch, const Verdict* verdicts, int nodes) {
  int passed = 0;  // under block verification the nodes before this one pass their drafts, and it ends the path
  if (row.rule == Acceptance::BLOCK) {
#pragma unroll 1
    for (int node = 1; node < row.num_active; ++node)
      if (verdicts[node].can_stop) passed = node;
    nodes = passed + 1;
  }
  const auto pick_of = [&](int node) -> const Pick& { return node < passed ? verdicts[node].draft : verdicts[node].own; };
  int last = 0, depth = 0;
#pragma unroll 1
  for (int node = 1; node < nodes; ++node) {
    if (row.depths[node] < 0) continue;
    const int parent = row.parents[node];
    const Pick& pick = pick_of(parent);
    if (row.depths[parent] < 0 || verdicts[parent].error || pick.finish || pick.token != row.drafts[node]) row.depths[node] = -1;
    if (row.depths[node] > depth) last = node, depth = row.depths[node];
  }
  const int error = verdicts[last].error, count = depth + !error;
  if (error && count) last = row.parents[last];
  close_entry(launch, count, count ? pick_of(last).token : 0, error ? FinishReason::ERROR : pick_of(last).finish, error);
#pragma unroll 1
  for (int index = count - 1; index >= 0; --index) {
    emit(launch, pick_of(last), last, index);
    if (index) last = row.parents[last];
  }
}

// Commits `row.verdict`, which thread 0 has written, over outputs that write_entry() has cleared.
DEVICE void commit(const Launch& launch) {
  const Verdict* verdicts = &row.verdict;
  int nodes = 1;
  if (row.num_active > 1) {
    Verdict* shared = verdicts_of(launch, row.slot);
    if (threadIdx.x == 0) shared[row.node] = row.verdict;
    if (!arrives_last(header_of(launch, row.slot).arrivals, row.num_active)) return;
    verdicts = scratch.verdicts, nodes = launch.nodes;
#pragma unroll 1
    for (int word = threadIdx.x; word < nodes * sizeof(Verdict) / 4; word += kThreads)
      reinterpret_cast<int*>(scratch.verdicts)[word] = __ldcg(reinterpret_cast<const int*>(shared) + word);
    __syncthreads();
  }
  if (threadIdx.x == 0) follow_verdicts(launch, verdicts, nodes);
}

}  // namespace trt_sampler
