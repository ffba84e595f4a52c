// Committing: the last node of an entry to finish follows the verdicts, appends the tokens and writes the outputs.
#pragma once

#include "record.cuh"
#include "scores.cuh"

namespace trt_sampler {

DEVICE void set_status(const Launch& launch, int which, int entry, int value) {
  if (launch.status) launch.status[static_cast<i64>(which) * launch.num_entries + entry] = value;
}

// Writes the outputs of an entry that emits nothing. Whatever is emitted comes after a barrier, and overwrites them.
DEVICE void clear_entry(const Launch& launch, int entry, int nodes) {
  const int index = threadIdx.x - 32;  // warp 0 is busy opening the row
  if (index < 0) return;
  if (index == 0) launch.new_tokens[entry] = 0;
  if (index < kStatusRows) set_status(launch, index, entry, 0);
  if (launch.beams && index < kBeamColumns) launch.beams[static_cast<i64>(entry) * kBeamColumns + index] = 0;
  if (launch.accepted_tokens && index < nodes) launch.accepted_tokens[entry * nodes + index] = -1;
  if (launch.accepted_nodes && index < nodes) launch.accepted_nodes[entry * nodes + index] = -1;
}

// Counts this block as finished, and tells the last of `expected` so. That one sees all that the others wrote.
DEVICE bool arrives_last(int& arrivals, int expected) {
  __syncthreads();  // the whole block's writes come before the fence
  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    last = atomicAdd(&arrivals, 1) >= expected - 1;
    if (last) arrivals = 0;
    __threadfence();
  }
  return __syncthreads_or(last);
}

// One thread calls these three.
DEVICE void emit(const Launch& launch, const Pick& pick, int node, int count) {
  const int first_place = row.place - row.node;
  if (row.record) row.record[row.header.tokens_at + row.header.length + count] = pick.token;
  launch.new_tokens[row.entry] = pick.token;
  if (launch.accepted_tokens) launch.accepted_tokens[first_place + count] = pick.token;
  if (launch.accepted_nodes) launch.accepted_nodes[first_place + count] = node;
  if (row.score_flags) {
    int* scores = scores_at(launch, first_place + node);
    scores[ScoreColumn::LOGPROB] = __float_as_int(pick.logprob);
    scores[ScoreColumn::RAW_LOGPROB] = __float_as_int(pick.raw_logprob);
    scores[ScoreColumn::RANK] = pick.rank;
  }
}

DEVICE void close_entry(const Launch& launch, int count, int finish, int error) {
  if (error) finish = FinishReason::ERROR;
  if (row.record) {
    Header& header = *reinterpret_cast<Header*>(row.record);
    header.length = row.header.length + count, header.finish = finish;
  }
  set_status(launch, StatusRow::COUNT, row.entry, count);
  if (finish) set_status(launch, StatusRow::FINISH, row.entry, finish);
  if (error) set_status(launch, StatusRow::ERROR, row.entry, error);
}

DEVICE void follow_verdicts(const Launch& launch, const Verdict* verdicts, int nodes) {
  int last = 0;  // under block verification, the node where the accepted prefix ends
  for (int node = 1; row.rule == Acceptance::BLOCK && node < row.num_active; ++node)
    if (verdicts[node].can_stop) last = node;
  int count = 0, finish = 0, error = 0;
  for (int node = 0; node < nodes && !finish && !(error = verdicts[node].error);) {
    const Pick& pick = node < last ? verdicts[node].draft : verdicts[node].own;
    emit(launch, pick, node, count++);
    finish = pick.finish;
    if (row.rule == Acceptance::BLOCK && node == last) break;
    const int parent = node++;
    while (node < nodes && !(row.depths[node] > 0 && row.parents[node] == parent && row.drafts[node] == pick.token))
      ++node;
  }
  close_entry(launch, count, finish, error);
}

DEVICE_CALL void commit_with_others(const Launch& launch, Verdict verdict) {
  Verdict* verdicts = verdicts_of(launch, row.slot);
  if (threadIdx.x == 0) verdicts[row.node] = verdict;
  if (!arrives_last(header_of(launch, row.slot).arrivals, row.num_active)) return;
  const int nodes = 1 + launch.num_drafts;
  for (int word = threadIdx.x; word < nodes * sizeof(Verdict) / 4; word += kThreads)
    reinterpret_cast<int*>(scratch.verdicts)[word] = __ldcg(reinterpret_cast<const int*>(verdicts) + word);
  __syncthreads();
  if (threadIdx.x == 0) follow_verdicts(launch, scratch.verdicts, nodes);
}

// Only thread 0's verdict counts.
DEVICE void commit(const Launch& launch, const Verdict& verdict) {
  if (row.num_active > 1) return commit_with_others(launch, verdict);
  if (threadIdx.x) return;
  if (!verdict.error) emit(launch, verdict.own, 0, 0);
  close_entry(launch, !verdict.error, verdict.own.finish, verdict.error);
}

}  // namespace trt_sampler
