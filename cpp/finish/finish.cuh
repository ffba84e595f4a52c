// The work of a row's first block once the tables are whole: from the draw to the commit.

DEVICE_CALL void lift_min_tokens() {
  stream_again([] { row().header.flags &= ~kFlag<MinTokens>; });
}

// What only some rows need before their draw.
DEVICE_CALL void do_preliminaries() {
  if (!row().plan.streams) return;
  if (UNLIKELY(has<MinTokens>()) && parameters<MinTokens>().yields && streamed_error() == RowError::NOTHING_LEFT)
    lift_min_tokens();
  if (UNLIKELY(has<TopNSigma>()) && !streamed_error()) {
    const float deviation = deviation_by_pass();
    if (threadIdx.x == 0) parameters<TopNSigma>().scale(deviation);
    __syncthreads();
  }
  sum_chunks();
}

// For every row that does more than commit its draw.
DEVICE_CALL void finish_row() {
  const Launch& launch = shared_launch();
  clear_outputs(launch);
  __syncthreads();
  if (!row().plan.active) return;
  if (row().plan.is_beam) return finish_beam_row(launch);
  if (is_mode<Mode::NOMINATE>(launch)) return nominate(launch, row_error());
  if (writes_rows(launch)) return filter_row(launch);
  if (row().plan.refines && !streamed_error()) {
    const int token = draw_refined();
    if (threadIdx.x == 0) row().token = token;
    __syncthreads();
  }
  if (is_mode<Mode::ELECT>(launch)) {
    if (row().plan.prepares) prepare_features();
    const int token = elect(launch);
    if (threadIdx.x == 0) row().token = token, row().error = max(-token, 0);
    __syncthreads();
  }
  if (proposes(launch)) {
    if (row().proposal.listed && !row_error()) write_proposal_list(launch);
    if (threadIdx.x == 0) emit_draft(launch, row().token, row_error() || row().token < 0);
    return;
  }
  if (row().proposal.listed && !row_error()) read_proposal_and_learn(launch);
  const bool is_verified = row().rule != Acceptance::STRICT;
  set_verdict(launch, is_verified ? verify(launch) : Verified{row().token, false, row_error()});
  if (row().score_flags) {
    __syncthreads();
    if (!is_mode<Mode::ENGINE>(launch)) {
      if (!row().verdict.error) score_verdict(launch);
    } else if (row().verdict.error) {
      blank_engine_scores(launch);
    } else {
      score_for_engine(launch, may_pass_draft());
    }
  }
  commit(launch);
}

DEVICE void conclude(int token) {
  if (UNLIKELY(!row().plan.commits_at_once)) {
    if (threadIdx.x == 0) row().token = token;
    return finish_row();
  }
  if (is_warp(0)) {  // only penalties by bounds can turn out to have left nothing
    const int finish = finish_reason_by_warp(token);
    commit_alone(shared_launch(), max(token, 0), token < 0 ? FinishReason::ERROR : finish,
                 token < 0 ? RowError::NOTHING_LEFT : 0);
  }
  if (!row().lease) asm volatile("exit;");  // returning would have to reload a spilled register first
}

// The rarer routes take every register. They do not come back to the kernel's own commit, so it holds none for them.
DEVICE_CALL void draw_and_conclude() { conclude(draw()); }

DEVICE void draw_and_commit() {
  if (row().plan.has_preliminaries) do_preliminaries();
  if (UNLIKELY(uniform(!row().plan.draws | (streamed_error() != 0)))) return finish_row();
  const int token = LIKELY(!is_adjusted()) ? try_draw() : kNoDraw;
  LIKELY(uniform(token != kNoDraw)) ? conclude(token) : draw_and_conclude();
}
