// The fused kernel: from logits to committed tokens in one launch, for any mix of settings.
//
// A cluster of blocks takes one row. It opens and plans the row and prepares its edits (prepare/), and streams the
// logits once (stream/). Its first block then draws (select/), and verifies, scores and commits (finish/).
//
// Invariant: a row's token depends on its logits and its record alone, never on the batch or the launch shape.
#pragma once

#include "finish/all.cuh"

namespace trt_sampler {

// Keeps memory busy while a row that has a block to itself searches its history.
DEVICE void prefetch_first_logits() {
  constexpr u32 kLine = 128;
  const u32 id = row().span.begin + threadIdx.x * kLine / bytes_of(row().dtype);
  if (Cluster().size == 1 && row().span.holds(id) && !is_narrow()) prefetch(row().logits + id * bytes_of(row().dtype));
}

// A copy of the launch that shows the compiler whether it is plain. The whole block waits for the opening, so a plain
// launch has one of its own, without the code for drafts.
template <bool kIsPlain>
DEVICE Launch as_known(Launch launch) {
  launch.route.is_plain = kIsPlain;
  if (kIsPlain) {
    launch.batch.nodes = 1, launch.drafts.count = launch.drafts.keeps_proposals = launch.workspace.tables_in_lease = 0;
    launch.narrow.columns = nullptr;
  }
  return launch;
}

// Warp 0 reads and plans the row. Returns each warp's first chunk, if the launch starts early. A barrier must follow.
template <bool kIsPlain>
DEVICE Bfloat16Chunk open_row(const Launch& given, const FieldSources& sources, Share share) {
  const Launch launch = as_known<kIsPlain>(given);
  const bool opens = is_warp(0);
  Location at = Location::of(launch, Cluster().index);
  Guess guess{};
  if (opens) {
    guess = prepare_row(launch, at);
  } else {
    copy_launch(given);
  }
  clear_scratch();
  await_previous_kernel();

  if (UNLIKELY(launch.logits.first_rows)) at.look_up_logits(launch);
  if (opens)
    has_tensor_params(launch) ? read_row_from_columns(launch, sources, at) : read_row_from_record(launch, at, guess);
  // The common case starts on its logits without the plan. Warp 0 has to have the header first, since a warp waits
  // for its loads together.
  Bfloat16Chunk first_chunk{};
  if (launch.route.starts_early & (at.logits_row >= 0) & (share.first < at.span.end_chunk()))
    first_chunk = Bfloat16Chunk::load(at.logits, share.first, at.span, Streamer::of(launch));
  if (opens) settle_row(launch);
  return first_chunk;
}

DEVICE void open_and_stream(const Launch& launch, const FieldSources& sources) {
  const Span span{u32(launch.logits.first_id), u32(launch.logits.end_id)};
  const Share share = Share::of(Cluster().rank, Cluster().size, span);
  const Bfloat16Chunk first_chunk =
      LIKELY(launch.route.is_plain) ? open_row<true>(launch, sources, share) : open_row<false>(launch, sources, share);
  __syncthreads();

  const Plan plan = row().plan;
  if (!plan.streams) return;
  // Blocks that start together also finish streaming together, and memory then idles while they all select. So in a
  // long launch each SM's first block gets a head start on its second, and from then on they take turns.
  if (UNLIKELY(launch.pacing.head_start_ns) && blockIdx.x - launch.pacing.num_sms < launch.pacing.num_sms)
    __nanosleep(launch.pacing.head_start_ns);
  if (launch.route.starts_early & !(plan.adjusted || plan.prepares || plan.sums_moment)) {
    return stream_from<true>(first_chunk, share, span.end_chunk(), [&, logits = row().logits](u32 index) {
      return Bfloat16Chunk::load(logits, index, span, Streamer::of(launch));
    });
  }
  if (plan.prepares | plan.has_edits) prefetch_first_logits();
  if (plan.prepares) prepare_features();
  stream_row();
}

// A jump to code that has not run yet waits for L2, and behind a model for memory. So the usual way through a row is
// inlined, and the body is kept within the 128 kB that a launch can prefetch. Rarer routes are calls. There is only one
// kernel, because the compiler would make its own copy of each call for every other.
__global__ __launch_bounds__(kThreads, 2) void fused_kernel(const __grid_constant__ Launch launch,
                                                            const __grid_constant__ FieldSources sources) {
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
  leave();
}

}  // namespace trt_sampler
