// The cache indirection of one beam request, traced back from the table of parents when an engine asks for it.
#pragma once

#include "features/all.cuh"

namespace trt_sampler {

// A block a beam. `indirection` is [blocks, width].
__global__ void trace_beams_kernel(const __grid_constant__ Launch launch, int* indirection, int width) {
  bool whole = true;
  for (int beam = threadIdx.x; beam < launch.batch.size; beam += blockDim.x)
    whole &= is_beam_of_group(launch, launch.batch.slots, beam, launch.batch.size);
  int length = 0, prompt_length = 0;
  if (__syncthreads_and(whole)) {
    const Header& header = header_of(launch, launch.batch.slots[blockIdx.x]);
    if (beams_of(launch, launch.batch.slots[blockIdx.x]).cumulative > -INFINITY)
      length = header.length, prompt_length = header.prompt_length;
  }
  int* out = indirection + static_cast<i64>(blockIdx.x) * width;
  for (int position = threadIdx.x; position < width; position += blockDim.x)
    out[position] = position < length ? 0 : kPadToken;
  __syncthreads();  // the path overwrites some of those zeros
  if (threadIdx.x || !launch.table.beam_steps) return;
  int ancestor = blockIdx.x;
  for (int position = length - 1; position >= prompt_length && ancestor >= 0 && ancestor < launch.batch.size;
       --position) {
    if (position < width) out[position] = ancestor;
    ancestor = launch.table.beam_parents[static_cast<i64>(launch.batch.slots[ancestor]) * launch.table.beam_steps +
                                         position - prompt_length];
  }
}

}  // namespace trt_sampler
