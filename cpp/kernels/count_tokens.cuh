// Builds the tables of counts for records that have just been written, with a block for each. Commits keep them up.
#pragma once

#include "features/all.cuh"

namespace trt_sampler {

__global__ __launch_bounds__(2 * kThreads) void count_tokens_kernel(const __grid_constant__ Launch launch,
                                                                    const i64* slots, int first_slot) {
  const int slot = slots ? slots[blockIdx.x] : first_slot;
  if (!is_slot(launch, slot)) return;
  const CountTable table = CountTable::of(launch, slot);
  for (int at = threadIdx.x; at < launch.counts.slot_bytes / sizeof(uint4); at += blockDim.x)
    reinterpret_cast<uint4*>(table.memory)[at] = {};
  __syncthreads();
  Penalties& penalties = parameters<Penalties>(record_of(launch, slot));
  const Header& header = header_of(launch, slot);
  const int* tokens = items(header.tokens, record_of(launch, slot));
  const int end = header.flags & kFlag<Beams> ? header.prompt_length : header.length;
  for (int first = penalties.start_for(end) + threadIdx.x / 32 * 32; first < end; first += blockDim.x) {
    const int at = first + lane();
    const u32 key = at < end ? penalties.key_at(at, tokens[at]) : ~0u, equal = __match_any_sync(kAllLanes, key);
    if (at < end && lane() == __ffs(equal) - 1) table.add<false>(key, __popc(equal));
  }
  if (threadIdx.x == 0) penalties.counted = end + 1;
}

}  // namespace trt_sampler
