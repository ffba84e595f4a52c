// The fused kernel: from logits to committed tokens in one launch, for any mix of settings.
//
// A cluster of blocks takes one row. It opens and plans the row (open.cuh, plan.cuh), prepares the few tokens that
// bias, penalties and bans touch (edits.cuh), and streams the logits once (stream.cuh). Its first block then collects
// the tables (collect.cuh) and takes the row's ending: greedy or a draw (draw.cuh), a draft's verification
// (rejection.cuh), beam candidates (beam.cuh) or a shard's nominations (shards.cuh). Scores (scores.cuh) and the commit
// (commit.cuh) come last.
//
// Invariant: a row's token depends on its logits and its record alone, never on the batch or the launch shape.
#pragma once

#include "beam.cuh"
#include "collect.cuh"
#include "draw.cuh"
#include "open.cuh"
#include "rejection.cuh"
#include "shards.cuh"

namespace trt_sampler {
namespace {

DEVICE int row_error() { return row.plan.streams ? streamed_error() : row.error; }
DEVICE bool may_pass_draft() { return row.draft_row && row.rule == Acceptance::BLOCK; }

// What a special launch makes of the plain draw, if there was one.
DEVICE_CALL Verified revise(const Launch& launch) {
  const int error = row_error();
  if (!error && row.draft_row) return verify_by_probability(launch);
  if (launch.mode == Mode::ELECT) {
    const int token = elect(launch);
    return {token, false, max(-token, 0)};
  }
  if (launch.mode == Mode::WEIGH) {
    if (threadIdx.x == 0) ratios_of(launch, row.slot)[row.node] = NAN;
    return {row.token, false, error};
  }
  if (row.rule == Acceptance::BLOCK) return {row.token, can_stop_without_draft(launch), error};
  if (error || !row.has_draft) return {row.token, false, error};
  return {is_close_enough(launch) ? row.next_draft : row.token};
}

// Sets `row.verdict`, but for its scores.
DEVICE void decide(const Launch& launch) {
  auto [token, can_stop, error] = launch.is_special ? revise(launch) : Verified{row.token, false, row_error()};
  if (!is_warp(0)) return;
  // Only a slot that is in the batch twice can leave a row without a token.
  if (!error && (token < 0 || token >= launch.vocab_size)) error = RowError::NOTHING_LEFT;
  const int finish = error ? FinishReason::ERROR : finish_reason_by_warp(token);
  const int draft_finish = !error && may_pass_draft() ? finish_reason_by_warp(row.next_draft) : 0;
  if (lane() == 0) row.verdict = {{error ? 0 : token, finish}, {row.next_draft, draft_finish}, error, can_stop};
}

DEVICE_CALL void score_verdict(const Launch& launch) {
  const int sorted = write_row_scores(launch, row.plan.draws ? row.kept.sorted : 0);
  score_pick(row.verdict.own, sorted);
  if (may_pass_draft()) score_pick(row.verdict.draft, sorted);
}

// Every ending but the plain one.
DEVICE_CALL void end_row(const Launch& launch) {
  if (row.plan.is_beam) return end_beam_row(launch);
  if (launch.mode == Mode::NOMINATE) return nominate(launch, row_error());
  decide(launch);
  if (row.score_flags) {
    __syncthreads();
    if (!row.verdict.error) score_verdict(launch);
  }
  if (proposes(launch)) {
    if (threadIdx.x == 0) launch.new_tokens[row.entry] = row.verdict.own.token;
  } else if (launch.mode != Mode::WEIGH) {
    commit(launch);
  }
}

// Writes the outputs of a row that gives nothing. Whatever it does give comes after a barrier, and overwrites this.
DEVICE void clear_outputs(const Launch& launch) {
  if (launch.mode == Mode::NOMINATE) {
    if (threadIdx.x < 2 && !row.plan.active) nominations_of(launch, 0, row.place)[threadIdx.x] = 0;
  } else if (row.node == 0 && warp() == 1 && (!row.plan.active || row.plan.is_beam || row.num_active > 1)) {
    EntryOutputs::of_row(launch).write(0, 0, 0, 0);
  }
}

// What only some rows need before their ending.
DEVICE_CALL void prepare_ending() {
  if (UNLIKELY(row.plan.decays)) decay_top_p();
  if (row.plan.streams) sum_chunks();
}

// The first block's work once the tables are whole.
DEVICE void lead(const Launch& launch) {
  if (row.plan.decays | row.plan.sums_kept | row.plan.sums_raw) prepare_ending();
  if (LIKELY(row.plan.draws & !streamed_error())) {
    const int token = draw();
    if (LIKELY(row.plan.is_plain)) {
      if (is_warp(0)) commit_alone(launch, max(token, 0), finish_reason_by_warp(token), 0);
      if (!row.lease) asm volatile("exit;");  // the way back would wait for a spilled register
      return;
    }
    if (threadIdx.x == 0) row.token = token;
  }
  clear_outputs(launch);
  __syncthreads();
  if (row.plan.active) end_row(launch);
}

// A warp for each line of the constant cache, so that their misses overlap.
DEVICE void copy_launch(const Launch& launch) {
  static_assert(sizeof(Launch) % 8 == 0 && sizeof(Launch) <= 64 * (kWarps - 1));
  const u32 word = (warp() - 1) * 8 + lane();
  if (lane() < 8 && word < sizeof(Launch) / 8)
    reinterpret_cast<u64*>(&shared_launch)[word] = reinterpret_cast<const u64*>(&launch)[word];
}

DEVICE void open_and_stream(const Launch& launch) {
  const Cluster cluster;
  const bool opens = is_warp(0);
  Location at = Location::of(launch, cluster.index);
  const Share share = Share::of(cluster.rank, cluster.size, at.span);
  const Streamer streamer = Streamer::of(launch);
  Guess guess{};
  if (opens) {
    guess = prepare_row(launch, at);
  } else {
    copy_launch(launch);
  }
  clear_scratch();
  await_previous_kernel();

  if (UNLIKELY(launch.logits_rows)) at.look_up_logits(launch);
  if (opens) read_row(launch, at, guess);
  // The common case starts on its logits without the plan. Warp 0 has to have the header first, since a warp waits
  // for its loads together.
  const auto load = [&](u32 index) { return Chunk<__nv_bfloat16>::load(at.logits, index, at.span, streamer); };
  const bool starts_early = (launch.dtype == kBfloat16) & (at.logits_row >= 0);
  Chunk<__nv_bfloat16> first_chunk{};
  if (starts_early & (share.first < at.span.end_chunk())) first_chunk = load(share.first);
  if (opens) settle_row(launch);
  __syncthreads();

  const Plan plan = row.plan;
  if (!plan.streams) return;
  // Blocks that start together also finish streaming together, and memory then idles while they all select. So in a
  // long launch each SM's first block gets a head start on its second, and from then on they take turns.
  if (UNLIKELY(launch.head_start_ns) && blockIdx.x - launch.num_sms < launch.num_sms) __nanosleep(launch.head_start_ns);
  if ((launch.dtype == kBfloat16) & !plan.adjusted)
    return stream_from<kNone>(first_chunk, share, at.span.end_chunk(), load);
  if (plan.adjusted & plan.has_edits) build_edits(shared_launch);
  stream_row();
}

__global__ __launch_bounds__(kThreads, 2) void sample_kernel(const __grid_constant__ Launch launch) {
  open_and_stream(launch);
  const Cluster cluster;
  if (!kTablesSpill && cluster.size > 1) {  // even for an idle row, so that all blocks pass the same barriers
    cluster.share();
    if (cluster.rank == 0 && row.plan.streams) collect_tables(cluster.size);
    cluster.part();
  }
  __syncthreads();
  admit_next_kernel();
  if (cluster.rank == 0) lead(shared_launch);
  if (UNLIKELY(row.lease)) return_lease(shared_launch);
}

}  // namespace
}  // namespace trt_sampler
