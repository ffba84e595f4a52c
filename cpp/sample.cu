// The fused kernel: from logits to committed tokens in one launch, for any mix of settings.
//
// A cluster of blocks takes one row. It opens the row (open.cuh), prepares the few tokens that bias, penalties and
// bans touch (edits.cuh), and streams the logits once (stream.cuh). Its first block then takes the row's ending:
// greedy or a draw (race.cuh), a draft's verification (rejection.cuh), beam candidates (beam.cuh) or a shard's
// nominations (shards.cuh). Scores (scores.cuh) and the commit (commit.cuh) come last.
//
// Invariant: a row's token depends on its logits and its record alone, never on the batch or the launch shape.
#include <cuda_runtime.h>

#include <algorithm>

#include "beam.cuh"
#include "cluster.cuh"
#include "open.cuh"
#include "rejection.cuh"
#include "shards.cuh"

namespace trt_sampler {
namespace {

// Chooses the node's token, with its scores. All threads get the same verdict.
DEVICE Verdict choose(const Launch& launch, Tops tops, int error) {
  Verdict verdict{};
  const Strips strips{kAdjusted, tops.adjusted};
  const Softmax softmax{unordered(tops.adjusted), row.inverse_temperature};
  const bool verifies = !error && row.draft_row;
  Kept kept{};
  int token = row.given_token;
  if (verifies) {
    const Verified verified = verify_by_probability(launch, strips, softmax);
    kept = verified.kept, token = verified.token, verdict.can_stop = verified.can_stop;
  } else if (launch.mode == Mode::WEIGH) {
    if (threadIdx.x == 0) ratios_of(launch, row.slot)[row.node] = NAN;
  } else if (launch.mode == Mode::ELECT) {
    token = elect(launch), error = max(-token, 0);
  } else if (!error && (token < 0 || row.needs_kept)) {
    const int drawn = draw(strips, softmax, kept);
    if (token < 0) token = row.next_draft >= 0 && is_close_enough(launch, strips, kept) ? row.next_draft : drawn;
  }
  if (launch.mode == Mode::WEIGH) return verdict;
  if (row.rule == Acceptance::BLOCK && !verifies) verdict.can_stop = can_stop_without_draft(launch);
  // Only a slot that is in the batch twice can leave a row without a token.
  if (!error && (token < 0 || token >= launch.vocab_size)) error = RowError::NOTHING_LEFT;
  verdict.error = error;
  if (error) return verdict;

  const bool may_pass_draft = verifies && row.rule == Acceptance::BLOCK;
  verdict.own.token = token, verdict.draft.token = row.next_draft;
  if (row.score_flags) {
    Pick picks[] = {verdict.own, verdict.draft};
    write_scores(launch, tops, kept, picks, 1 + may_pass_draft);
    verdict.own = picks[0], verdict.draft = picks[1];
  }
  if (threadIdx.x == 0 && row.record) {
    verdict.own.finish = finish_reason(token);
    if (may_pass_draft) verdict.draft.finish = finish_reason(row.next_draft);
  }
  return verdict;
}

DEVICE void end_row(const Launch& launch) {
  const Tops tops = row.streams ? Tops::of_row() : Tops{};
  if (row.header.flags & Flag::BEAM && launch.mode == Mode::SAMPLE) return end_beam_row(launch, tops);
  const int error = row.streams ? error_of(tops) : row.error;
  if (row.header.top_p_decay) decay_top_p();
  if (launch.mode == Mode::NOMINATE) return nominate(launch, tops, error);
  const Verdict verdict = choose(launch, tops, error);
  if (proposes(launch)) {
    if (threadIdx.x == 0) launch.new_tokens[row.entry] = verdict.own.token;
  } else if (launch.mode != Mode::WEIGH) {
    commit(launch, verdict);
  }
}

__global__ __launch_bounds__(kThreads, 2) void sample_kernel(const __grid_constant__ Launch launch) {
  const Cluster cluster;
  cluster.announce_start();
  const Location at = Location::of(launch, cluster.index);
  const Share share{at.span.first_chunk() + cluster.rank * kWarps + warp(), cluster.size * kWarps,
                    cluster.distance_to_leader(dynamic_memory)};

  // The header is two dependent loads away. The common case starts on its logits meanwhile.
  const bool starts_early = launch.dtype == kBfloat16 && at.logits_row >= 0;
  Chunk<__nv_bfloat16> first_chunk;
  if (starts_early && share.first < at.span.end_chunk())
    first_chunk = Chunk<__nv_bfloat16>::load(at.logits, share.first, at.span);
  open_row(launch, at);
  if (launch.mode == Mode::NOMINATE) {
    if (cluster.rank == 0 && threadIdx.x < 2) nominations_of(launch, 0, at.place)[threadIdx.x] = 0;
  } else if (cluster.rank == 0 && at.node == 0) {
    clear_entry(launch, at.entry, nodes_per_entry(launch));
  }
  __syncthreads();
  cluster.await_start();

  if (row.streams && !row.adjusted && starts_early) {
    stream_from<__nv_bfloat16, false>(first_chunk, share);
  } else if (row.streams && !row.adjusted) {
    stream_any_dtype<false>(share);
  } else if (row.streams) {
    if (row.has_edits) build_edits(launch);
    stream_any_dtype<true>(share);
  }
  cluster.sync();  // even for an idle row: no block may leave while another can still write to it
  if (cluster.rank == 0 && row.active) end_row(launch);
  if (row.lease) return_lease(launch);
}

i64 round_up(i64 bytes) { return (bytes + 255) / 256 * 256; }

// A row is split while SMs would idle, as long as each block still has a chunk for every warp.
int cluster_size(const Launch& launch, int rows) {
  const int chunks = Tables::num_chunks(std::min(launch.num_columns, launch.vocab_size));
  int size = 1;
  while (size < launch.max_cluster && 2 * size * rows <= launch.num_sms && size * kWarps < chunks) size *= 2;
  return launch.mode == Mode::ELECT ? 1 : size;
}

}  // namespace

#define TRY(call) \
  if (const cudaError_t error = (call)) return error

int configure(Launch& launch) {
  int per_sm, per_block, reserved, has_clusters;
  cudaFuncAttributes kernel;
  TRY(cudaDeviceGetAttribute(&launch.num_sms, cudaDevAttrMultiProcessorCount, launch.device));
  TRY(cudaDeviceGetAttribute(&per_sm, cudaDevAttrMaxSharedMemoryPerMultiprocessor, launch.device));
  TRY(cudaDeviceGetAttribute(&per_block, cudaDevAttrMaxSharedMemoryPerBlockOptin, launch.device));
  TRY(cudaDeviceGetAttribute(&reserved, cudaDevAttrReservedSharedMemoryPerBlock, launch.device));
  TRY(cudaDeviceGetAttribute(&has_clusters, cudaDevAttrClusterLaunch, launch.device));
  TRY(cudaFuncGetAttributes(&kernel, sample_kernel));
  const int most = per_block - kernel.sharedSizeBytes, for_two = per_sm / 2 - reserved - kernel.sharedSizeBytes;
  TRY(cudaFuncSetAttribute(sample_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most));

  // The edits take what the tables leave, without costing the SM its second block.
  const int tables = Tables::bytes(launch.vocab_size);
  launch.tables_spill = tables > most;
  const int shared_tables = launch.tables_spill ? 0 : tables;
  const int room = (shared_tables <= for_two ? for_two : most) - shared_tables;
  launch.shared_edits = std::min({launch.max_edits, kMaxSharedEdits, room / 4});
  launch.shared_bytes = shared_tables + 4 * launch.shared_edits;
  launch.max_cluster = has_clusters && kernel.ptxVersion >= 90 && !launch.tables_spill ? 8 : 1;  // the portable limit

  int blocks_per_sm;
  TRY(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks_per_sm, sample_kernel, kThreads, launch.shared_bytes));
  launch.num_leases = std::max(blocks_per_sm, 1) * launch.num_sms;
  launch.lease_bytes =
      round_up(tables - shared_tables + (launch.max_edits > launch.shared_edits ? 8ll * launch.max_edits : 0));
  const i64 nodes = static_cast<i64>(launch.num_slots) * launch.max_nodes;
  const i64 candidates = static_cast<i64>(launch.num_slots) * launch.max_beam_candidates;
  launch.verdicts_at = round_up(launch.num_leases * sizeof(int));
  launch.ratios_at = launch.verdicts_at + round_up(nodes * sizeof(Verdict));
  launch.beam_candidates_at = launch.ratios_at + round_up(nodes * sizeof(float));
  launch.leases_at = launch.beam_candidates_at + round_up(candidates * sizeof(BeamCandidate));
  launch.workspace_bytes = launch.leases_at + launch.num_leases * launch.lease_bytes;
  return cudaSuccess;
}

int launch_sample(const Launch& launch) {
  const int rows = launch.num_entries * nodes_per_entry(launch);
  if (!rows) return cudaSuccess;
  const u32 size = cluster_size(launch, rows);
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {size, 1, 1};
  const cudaLaunchConfig_t config{dim3(rows * size),
                                  dim3(kThreads),
                                  static_cast<size_t>(launch.shared_bytes),
                                  static_cast<cudaStream_t>(launch.stream),
                                  &cluster,
                                  size > 1};
  return cudaLaunchKernelEx(&config, sample_kernel, launch);
}

}  // namespace trt_sampler
