// What one node decides: its token, and whether that ends the sequence.

DEVICE int row_error() { return row().plan.streams ? streamed_error() : row().error; }
DEVICE bool may_pass_draft() {
  return row().has_distribution && row().rule == Acceptance::BLOCK && row().node + 1 != row().num_proposed;
}

// What the node's rule makes of its draw, if there was one.
DEVICE_CALL Verified verify(const Launch& launch) {
  const int error = row_error();
  if (row().rule != Acceptance::RELAXED) return verify_by_probability(launch, error);
  return {!error && row().has_draft && is_close_enough(launch) ? row().next_draft : row().token, false, error};
}

DEVICE void start_verdict(const Launch& launch, Verified verified, bool may_pass) {
  auto [token, can_stop, error] = verified;
  if (!is_warp(0)) return;
  // Only a slot that is in the batch twice can leave a row without a token.
  if (!error && !row().is_given && (token < 0 || token >= launch.table.vocab_size)) error = RowError::NOTHING_LEFT;
  const int finish = error ? FinishReason::ERROR : finish_reason_by_warp(token);
  const int draft_finish = !error && may_pass ? finish_reason_by_warp(row().next_draft) : 0;
  if (lane() == 0) row().verdict = {{error ? 0 : token, finish}, {row().next_draft, draft_finish}, error, can_stop};
}

// Adds to the verdict what repetition detection finds.
DEVICE_CALL void end_loops() {
  __syncthreads();
#pragma unroll 1
  for (int index = 0; !row().verdict.error && index <= may_pass_draft(); ++index) {
    Pick& pick = row().verdict.pick(index);
    const int reason = loop_reason(pick.token);
    if (threadIdx.x == 0) pick.finish = reason_with(min(rank_of(pick.finish), rank_of(reason)));
  }
}

DEVICE_NEAR void score_verdict(const Launch& launch) {
  const int sorted = write_row_scores(launch, row().plan.draws ? row().kept.sorted : 0);
#pragma unroll 1
  for (int index = 0; index <= may_pass_draft(); ++index) score_pick(launch, row().verdict.pick(index), sorted);
  __syncwarp();
  if (threadIdx.x < Outputs::kPickValues) write_pick_value(launch, row().verdict.own, row().node, threadIdx.x);
}

// Writes the outputs of a node that emits nothing. Whatever it does emit comes after a barrier, and overwrites this.
DEVICE void clear_node_outputs(const Launch& launch) {
  if (!is_warp(1)) return;
  if (row().node == 0) return Outcome{}.write_all(launch);
  if (lane() == 0) write_for_entry(launch, Outputs::kRowTokens, row().node, 0);
}

// The outputs of a row that is not active.
DEVICE void write_idle_outputs(const Launch& launch) {
  if (is_mode<Mode::NOMINATE>(launch)) {
    if (threadIdx.x < 2) nominations_of(launch, 0, row().place)[threadIdx.x] = 0;
  } else if (proposes(launch)) {
    if (threadIdx.x == 0) emit_draft(launch, 0, true);
  } else if (!is_mode<Mode::FILTER>(launch)) {
    clear_node_outputs(launch);
    if (!is_engine(launch)) return;
    write_blank_scores(launch);
    if (row().node == 0 && threadIdx.x == 0) close_for_engine(launch, 0, 0);
  }
}
