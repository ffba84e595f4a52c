// Sizes the fused kernel's memory for a device, and shapes each launch. The kernels are compiled here, once.
#include <algorithm>

#include "host/launch.h"
#include "kernels/count_tokens.cuh"
#include "kernels/fused.cuh"
#include "kernels/trace_beams.cuh"

namespace trt_sampler {
namespace {

Route route_of(const Launch& launch) {
  const int mode = launch.batch.mode;
  const bool samples = mode == Mode::SAMPLE || mode == Mode::STATELESS || mode == Mode::ENGINE || mode == Mode::FILTER;
  const bool has_drafts =
      launch.batch.nodes > 1 || launch.drafts.count || (launch.drafts.keeps_proposals && mode != Mode::SAMPLE);
  const bool adds_nothing = !has_drafts && !launch.overrides.tokens && !launch.overrides.processed_rows;
  const bool is_usual = !launch.narrow.columns && launch.workspace.tables_in_shared;
  return {is_usual && samples && adds_nothing, is_usual && mode != Mode::ELECT && launch.logits.dtype == kBfloat16};
}

i64 round_up(i64 bytes) { return (bytes + 255) / 256 * 256; }

// A row is split while SMs would idle, as long as each block still has a chunk for every warp.
int cluster_size(const Call& call, int rows) {
  const Launch& launch = call.launch;
  const int chunks = Tables::chunks_of(launch.logits.end_id - launch.logits.first_id);
  int size = 1;
  while (size < call.host.max_cluster && 2 * size * rows <= launch.pacing.num_sms && size * kWarps < chunks) size *= 2;
  return launch.batch.mode == Mode::ELECT ? 1 : size;
}

// A launch that starts while the kernel before still runs may put two blocks on the first SMs to come free, which then
// take twice as long as the rest. So one that needs most SMs asks for too much memory to share any. Larger clusters are
// left alone, since they would no longer all fit their groups of SMs at once.
int shared_bytes_for(const Call& call, int rows, int cluster) {
  const int blocks = rows * cluster, num_sms = call.launch.pacing.num_sms;
  const bool needs_most_sms = blocks <= num_sms && 2 * blocks > num_sms;
  return call.host.is_hopper_or_later && needs_most_sms && cluster <= 2 ? call.host.lone_shared_bytes
                                                                        : call.host.shared_bytes;
}

// Returns the workspace's size.
i64 lay_out(Workspace& space, i64 num_slots) {
  space.lease_bytes =
      round_up(space.tables_in_lease + (space.max_edits > space.shared_edits ? 8ll * space.max_edits : 0));
  const i64 nodes = num_slots * space.max_nodes;
  space.arrivals_at = round_up(space.num_resident * sizeof(int));
  space.verdicts_at = space.arrivals_at + round_up(num_slots * sizeof(int));
  space.ratios_at = space.verdicts_at + round_up(nodes * sizeof(Verdict));
  space.proposals_at = space.ratios_at + round_up(nodes * sizeof(float));
  space.lists_at = space.proposals_at + round_up((nodes - num_slots) * sizeof(Proposal));
  space.fits_at = space.lists_at + round_up((nodes - num_slots) * sizeof(ProposalList));
  space.beam_candidates_at = space.fits_at + round_up(space.max_nodes * sizeof(ScaleFit));
  space.leases_at = space.beam_candidates_at + round_up(num_slots * space.max_beam_candidates * sizeof(BeamCandidate));
  return space.leases_at + space.num_resident * space.lease_bytes;
}

}  // namespace

cudaError_t configure(Call& call) {
  Host& host = call.host;
  Launch& launch = call.launch;
  Workspace& space = launch.workspace;
  int per_sm, per_block, reserved;
  TRY(cudaDeviceGetAttribute(&launch.pacing.num_sms, cudaDevAttrMultiProcessorCount, host.device));
  TRY(cudaDeviceGetAttribute(&per_sm, cudaDevAttrMaxSharedMemoryPerMultiprocessor, host.device));
  TRY(cudaDeviceGetAttribute(&per_block, cudaDevAttrMaxSharedMemoryPerBlockOptin, host.device));
  TRY(cudaDeviceGetAttribute(&reserved, cudaDevAttrReservedSharedMemoryPerBlock, host.device));
  TRY(cudaDeviceGetAttribute(&host.l2_bytes, cudaDevAttrL2CacheSize, host.device));
  TRY(runs_hopper_code(fused_kernel, host.device,
                       host.is_hopper_or_later));  // which loads it, so that no request can stall on that
  TRY(cudaFuncSetAttribute(fused_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, per_block));
  const int most = host.shared_limit ? std::clamp<int>(host.shared_limit, sizeof(Fixed), per_block) : per_block;
  const int for_two = std::min(per_sm, most + reserved) / 2 - reserved;

  // The edits take what the tables leave, without costing the SM its second block.
  const int tables = Tables::bytes(Tables::chunks_of(launch.table.vocab_size)), fixed = sizeof(Fixed);
  (fixed + tables <= most ? space.tables_in_shared : space.tables_in_lease) = tables;
  const int taken = fixed + space.tables_in_shared;
  const int room = (taken <= for_two ? for_two : most) - taken;
  space.shared_edits = std::min({space.max_edits, kMaxSharedEdits, room / 4});
  host.shared_bytes = taken + 4 * space.shared_edits;
  host.lone_shared_bytes = std::max(host.shared_bytes, std::min(for_two + 1, most));
  // The portable limit. 16 would save a lone row up to 0.6 us, but cannot launch on a stream of a green context.
  host.max_cluster = host.is_hopper_or_later && space.tables_in_shared ? 8 : 1;

  int blocks_per_sm;
  TRY(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks_per_sm, fused_kernel, kThreads, host.shared_bytes));
  space.num_resident = blocks_per_sm * launch.pacing.num_sms;
  CountTable::lay_out(launch.counts, launch.table.vocab_size);
  host.workspace_bytes = lay_out(space, launch.table.num_slots);
  return cudaSuccess;
}

cudaError_t launch_rows(Call call) {
  Launch& launch = call.launch;
  Logits& logits = launch.logits;
  const int rows = launch.batch.size * launch.batch.nodes, vocab_size = launch.table.vocab_size;
  if (!rows) return cudaSuccess;
  if (call.columns.count > kMaxColumns) return cudaErrorInvalidValue;

  const int bytes = logits.dtype == kFloat32 ? 4 : 2;
  logits.first_id = std::min(call.host.vocab_offset, vocab_size);
  logits.end_id = logits.first_id + std::min(call.host.logits_width, vocab_size - logits.first_id);
  logits.data -= logits.first_id * bytes, logits.stride *= bytes;

  const int row_bytes = (logits.end_id - logits.first_id) * bytes, resident = launch.workspace.num_resident;
  if (launch.narrow.columns) launch.narrow.width = logits.end_id, logits.end_id = vocab_size;
  launch.pacing.exceeds_l2 = static_cast<i64>(rows) * row_bytes > call.host.l2_bytes;
  const bool takes_turns = resident == 2 * launch.pacing.num_sms && rows > 2 * resident;
  // About the time that an SM takes to stream a row alone, at 26 bytes a nanosecond; more than 10 us gains nothing.
  launch.pacing.head_start_ns = takes_turns ? std::min(row_bytes / 26, 10000) : 0;
  launch.route = route_of(launch);
  launch.out = call.results.tokens ? outputs_in(call.results, launch) : outputs_in(call.step, launch);
  const u32 size = cluster_size(call, rows);
  const size_t shared_bytes = shared_bytes_for(call, rows, size);
  return launch_overlapped(fused_kernel, {dim3(rows, size), dim3(kThreads), shared_bytes, call.host.stream},
                           call.host.is_hopper_or_later, launch, call.columns);
}

cudaError_t launch_count_tokens(const Launch& launch, const i64* slots, int first_slot, int count,
                                cudaStream_t stream) {
  const cudaLaunchConfig_t config{dim3(count), dim3(2 * kThreads), 0, stream};
  return cudaLaunchKernelEx(&config, count_tokens_kernel, launch, slots, first_slot);
}

cudaError_t launch_trace_beams(const Launch& launch, int* indirection, int beams, int width, cudaStream_t stream) {
  const cudaLaunchConfig_t config{dim3(beams), dim3(128), 0, stream};
  return beams ? cudaLaunchKernelEx(&config, trace_beams_kernel, launch, indirection, width) : cudaSuccess;
}

}  // namespace trt_sampler
