// The work of a row's first block once the tables are whole: from the draw to the commit.

// Has thread 0 change the row's adjustments, for a second pass by the first block alone.
template <class Change>
DEVICE void ask_to_stream_again(Change change) {
  update_shared([&] {
    change(), row().tops[kAdjusted] = 0;
    row().plan.adjusted = row().plan.streams_alone = true, row().plan.lazy_penalties = false;
  });
}

// What only some rows need before their draw. Returns whether the row has to be streamed again.
DEVICE_NEAR bool do_preliminaries() {
  if (!row().plan.streams) return false;
  if (UNLIKELY(has<MinTokens>()) && parameters<MinTokens>().yields && streamed_error() == RowError::NOTHING_LEFT)
    return ask_to_stream_again([] { row().header.flags &= ~kFlag<MinTokens>; }), true;
  if (UNLIKELY(has<TopNSigma>()) && !streamed_error()) {
    const float deviation = find_deviation();
    if (threadIdx.x == 0) parameters<TopNSigma>().scale(deviation);
    __syncthreads();
  }
  sum_chunks();
  if (LIKELY(!row().plan.shifted) || row().tops[kRaw] < kOrderedLowest || row().tops[kRaw] >= kOrderedInfinity)
    return false;
  ask_to_stream_again([] {  // penalties and bias act on a beam's logprobs, which only a first pass gives
    row().shift_top = row().raw.top, row().shift_log = row().raw.log_sum, row().plan.has_preliminaries = false;
  });
  return true;
}

// The finish comes in pieces that each end the row, since a jump over code that is not needed waits for L2.

// Has `row().token` ready for all threads, after the filters that follow top-p.
DEVICE void settle_token() {
  __syncthreads();
  if (LIKELY(!row().plan.refines) || streamed_error()) return;
  const int token = draw_refined();
  if (threadIdx.x == 0) row().token = token;
  __syncthreads();
}

DEVICE_EXIT void finish_draft() {
  settle_token();
  if (row().proposal.listed && !row_error()) write_proposal_list(shared_launch());
  if (threadIdx.x == 0) emit_draft(shared_launch(), row().token, row_error() || row().token < 0);
  leave();
}

// Verifies, scores and commits. kAlone promises `plan.is_alone`.
template <bool kAlone>
[[noreturn]] DEVICE void finish_node() {
  const Launch& launch = shared_launch();
  if (!kAlone && has_other_nodes()) clear_node_outputs(launch);
  settle_token();
  if (!kAlone && row().proposal.listed && !row_error()) read_proposal_and_learn(launch);
  const bool is_verified = !kAlone && row().rule != Acceptance::STRICT, may_pass = !kAlone && may_pass_draft();
  start_verdict(launch, is_verified ? verify(launch) : Verified{row().token, false, row_error()}, may_pass);
  if (UNLIKELY(may_loop())) end_loops();
  if (uniform(row().score_flags)) {
    __syncthreads();
    uniform(row().verdict.error) ? write_blank_scores(launch) : score_verdict(launch);
  }
  commit(launch, !kAlone && has_other_nodes());
  leave();
}

[[noreturn]] DEVICE_NEAR void finish_alone() { finish_node<true>(); }
DEVICE_EXIT void finish_any_node() { finish_node<false>(); }

// For a row that makes no draw.
DEVICE_EXIT void finish_without_draw() {
  const Launch& launch = shared_launch();
  if (row().plan.is_beam) clear_node_outputs(launch);
  __syncthreads();
  if (!row().plan.active) {
    write_idle_outputs(launch);
  } else if (row().plan.is_beam) {
    finish_beam_row(launch);
  } else if (is_mode<Mode::NOMINATE>(launch)) {
    nominate(launch, row_error());
  } else if (writes_rows(launch)) {
    filter_row(launch);
  } else {
    if (is_mode<Mode::ELECT>(launch)) {
      if (row().plan.prepares) prepare_features();
      const int token = elect(launch);
      if (threadIdx.x == 0) row().token = token, row().error = max(-token, 0);
    }
    proposes(launch) ? finish_draft() : finish_any_node();
  }
  if (writes_rows(launch)) write_filtered_row(launch);
  leave();
}

[[noreturn]] DEVICE void finish_with(int token) {
  if (UNLIKELY(!row().plan.commits_at_once)) {
    if (threadIdx.x == 0) row().token = token;
    if (row().plan.is_alone) finish_alone();
    proposes(shared_launch()) ? finish_draft() : finish_any_node();
  }
  await_lookups();
  if (is_warp(0)) {  // only lazy penalties can turn out to have left nothing
    const int finish = finish_reason_by_warp(token);
    commit_alone(shared_launch(), max(token, 0), token < 0 ? FinishReason::ERROR : finish,
                 token < 0 ? RowError::NOTHING_LEFT : 0);
  }
  leave();
}

template <class Route>
DEVICE_EXIT void finish_by(Route route) {
  finish_with(route());
}

struct FinishBy {
  template <class Route>
  DEVICE void operator()(Route route) const {
    finish_by(route);
  }
};

DEVICE_EXIT void finish_adjusted() { finish_with(draw<kAdjusted>(FinishBy{})); }

DEVICE void finish_unless_it_draws() {
  if (UNLIKELY(uniform(!row().plan.draws | (streamed_error() != 0)))) finish_without_draw();
}

// A deeper caller would leave the streams fewer registers.
DEVICE_EXIT void stream_again_and_finish() {
  do {
    stream_row<true>();
    __syncthreads();
  } while (row().plan.has_preliminaries && do_preliminaries());
  finish_unless_it_draws();
  finish_adjusted();
}

// Penalties can move so much that the row is better streamed again, with them.
DEVICE_EXIT void finish_lazily() {
  const Plan plan = row().plan;
  int token = kNoDraw;
  if (uniform(plan.has_noise_bounds)) token = plan.sums_kept ? race_lazily_within_top_p() : race_lazily<false>();
  if (uniform(token == kNoDraw && !plan.sums_kept))
    token = draw_within_bounds(!(plan.adjusted | plan.tables_in_lease | plan.has_noise_bounds));
  if (LIKELY(uniform(token != kNoDraw))) finish_with(token);
  ask_to_stream_again([] { row().plan.has_preliminaries = row().plan.sums_kept; });
  clear_scratch();
  stream_again_and_finish();
}

[[noreturn]] DEVICE void draw_and_commit() {
  if (row().plan.has_preliminaries && UNLIKELY(uniform(do_preliminaries()))) stream_again_and_finish();
  finish_unless_it_draws();
  if (UNLIKELY(uniform(!is_plain()))) uniform(row().plan.lazy_penalties) ? finish_lazily() : finish_adjusted();
  finish_with(draw<kPlain>(FinishBy{}));
}
