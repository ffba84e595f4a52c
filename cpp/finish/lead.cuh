// The work of a row's first block once the tables are whole: from the draw to the commit.
#pragma once

#include "finish/beams.cuh"
#include "finish/filtered.cuh"
#include "finish/verdict.cuh"
#include "select/refine.cuh"

namespace trt_sampler {

constexpr int kNoDraw = -2;  // a draw that finds no token gives -1

DEVICE_CALL void lift_min_tokens(const Launch& launch) {
  stream_again(launch, [] { row().header.flags &= ~kFlag<MinTokens>; });
}

// What only some rows need before their draw.
DEVICE_CALL void do_preliminaries() {
  if (!row().plan.streams) return;
  if (UNLIKELY(has<MinTokens>()) && parameters<MinTokens>().yields && streamed_error() == RowError::NOTHING_LEFT)
    lift_min_tokens(shared_launch());
  if (UNLIKELY(has<TopNSigma>()) && !streamed_error()) {
    const float deviation = deviation_by_pass();
    if (threadIdx.x == 0) parameters<TopNSigma>().scale(deviation);
    __syncthreads();
  }
  sum_chunks();
}

// For every row that does more than commit its draw.
DEVICE_CALL void finish_row(const Launch& launch) {
  if (kServesRecords && row().plan.is_beam) return finish_beam_row(launch);
  if (is_mode<Mode::NOMINATE>(launch)) return nominate(launch, row_error());
  if (writes_rows(launch)) return filter_row(launch);
  if (row().plan.refines && !streamed_error()) {
    const int token = draw_refined();
    if (threadIdx.x == 0) row().token = token;
    __syncthreads();
  }
  const bool is_verified = kServesDrafts && row().rule != Acceptance::STRICT;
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
  if (proposes(launch)) {
    if (threadIdx.x == 0) launch.out.new_tokens[row().entry] = row().verdict.own.token;
  } else if (!weighs(launch)) {
    commit(launch);
  }
}

// As a call, it leaves the kernel nothing to hold across the draw, whose rarer routes take every register.
DEVICE_CALL void conclude(int token) {
  const Launch& launch = shared_launch();
  if (LIKELY(token != kNoDraw)) {
    if (LIKELY(row().plan.commits_at_once)) {
      if (is_warp(0)) {  // only penalties by bounds can turn out to have left nothing
        const int finish = finish_reason_by_warp(token);
        commit_alone(launch, max(token, 0), token < 0 ? FinishReason::ERROR : finish,
                     token < 0 ? RowError::NOTHING_LEFT : 0);
      }
      if (!row().lease) asm volatile("exit;");  // returning would have to reload a spilled register first
      return;
    }
    if (threadIdx.x == 0) row().token = token;
  }
  clear_outputs(launch);
  __syncthreads();
  if (row().plan.active) finish_row(launch);
}

DEVICE void lead() {
  if (row().plan.has_preliminaries) do_preliminaries();
  conclude(LIKELY(row().plan.draws & !streamed_error()) ? draw() : kNoDraw);
}

}  // namespace trt_sampler
