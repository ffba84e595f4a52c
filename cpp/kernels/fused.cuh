// The fused kernel: from logits to committed tokens in one launch, for any mix of settings.
//
// A cluster of blocks takes one row. It opens and plans the row and prepares its edits (prepare/), and streams the
// logits once (stream/). Its first block then draws (select/), and verifies, scores and commits (finish/).
//
// Invariant: a row's token depends on its logits and its record alone, never on the batch or the launch shape.
#pragma once

#include "finish/finish.cuh"
#include "prepare/open.cuh"
#include "stream/collect.cuh"

namespace trt_sampler {

// Keeps memory busy while a row that has a block to itself searches its history.
DEVICE void prefetch_first_logits() {
  constexpr u32 kLine = 128;
  const u32 id = row().span.begin + threadIdx.x * kLine / bytes_of(row().dtype);
  if (Cluster().size == 1 && row().span.holds(id) && !is_narrow()) prefetch(row().logits + id * bytes_of(row().dtype));
}

DEVICE void open_and_stream(const Launch& launch, const FieldSources& sources) {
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

  if (UNLIKELY(launch.logits.first_rows)) at.look_up_logits(launch);
  if (opens)
    has_tensor_params(launch) ? read_row_from_columns(launch, sources, at) : read_row_from_record(launch, at, guess);
  // The common case starts on its logits without the plan. Warp 0 has to have the header first, since a warp waits
  // for its loads together.
  const auto load = [&](u32 index) { return Chunk<__nv_bfloat16>::load(at.logits, index, at.span, streamer); };
  const bool starts_early = launch.route.starts_early & (at.logits_row >= 0);
  Chunk<__nv_bfloat16> first_chunk{};
  if (starts_early & (share.first < at.span.end_chunk())) first_chunk = load(share.first);
  if (opens) settle_row(launch);
  __syncthreads();

  const Plan plan = row().plan;
  if (!plan.streams) return;
  // Blocks that start together also finish streaming together, and memory then idles while they all select. So in a
  // long launch each SM's first block gets a head start on its second, and from then on they take turns.
  if (UNLIKELY(launch.pacing.head_start_ns) && blockIdx.x - launch.pacing.num_sms < launch.pacing.num_sms)
    __nanosleep(launch.pacing.head_start_ns);
  if (launch.route.starts_early & !plan.adjusted & !plan.prepares)
    return stream_from<kPlain>(first_chunk, share, at.span.end_chunk(), load);
  if (plan.prepares | plan.has_edits) prefetch_first_logits();
  if (plan.prepares) prepare_features();
  if (row().plan.adjusted & row().plan.has_edits) build_edits();
  stream_row();
}

DEVICE void sample_row(const Launch& launch, const FieldSources& sources) {
  open_and_stream(launch, sources);
  const Cluster cluster;
  if (cluster.size > 1) {  // even for an idle row, so that all blocks pass the same barriers
    cluster.share();
    if (cluster.rank == 0 && row().plan.streams) collect_tables(cluster.size);
    cluster.part();
  }
  __syncthreads();
  admit_next_kernel();
  if (cluster.rank == 0) draw_and_commit();
  if (writes_rows(launch)) write_filtered_row(shared_launch());
  if (UNLIKELY(row().lease)) return_lease(shared_launch());
}

// A jump to code that has not run yet waits for L2. So each common kind of launch has its own copy of the usual way
// through a row, which leaves out what the others need. The rarer routes are calls, which all three share.
__global__ __launch_bounds__(kThreads, 2) void fused_kernel(const __grid_constant__ Launch launch,
                                                            const __grid_constant__ FieldSources sources) {
  if (LIKELY(launch.route.is_plain_step)) {
    __builtin_assume(launch.batch.mode == Mode::SAMPLE);
    __builtin_assume(launch.batch.nodes == 1);
    __builtin_assume(launch.drafts.count == 0);
    __builtin_assume(launch.narrow.columns == nullptr);
    sample_row(launch, sources);
  } else if (has_tensor_params(launch)) {
    sample_row(launch, sources);
  } else {
    sample_row(launch, sources);
  }
}

}  // namespace trt_sampler
