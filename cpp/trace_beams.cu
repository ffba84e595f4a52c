// The cache indirection of one beam request, traced back from the table of parents when an engine asks for it.
#include <cuda_runtime.h>

#include "record.cuh"

namespace trt_sampler {
namespace {

// A block a beam. `launch.indirection` is [num_rows, num_columns].
__global__ void trace_beams_kernel(const __grid_constant__ Launch launch) {
  bool whole = true;
  for (int beam = threadIdx.x; beam < launch.num_entries; beam += blockDim.x)
    whole &= is_beam_of_group(launch, launch.slots, beam, launch.num_entries);
  int length = 0, prompt_length = 0;
  if (__syncthreads_and(whole)) {
    const Header& header = header_of(launch, launch.slots[blockIdx.x]);
    if (header.cumulative > -INFINITY) length = header.length, prompt_length = header.prompt_length;
  }
  int* out = launch.indirection + static_cast<i64>(blockIdx.x) * launch.num_columns;
  for (int position = threadIdx.x; position < launch.num_columns; position += blockDim.x)
    out[position] = position < length ? 0 : kPadToken;
  __syncthreads();  // the path overwrites some of those zeros
  if (threadIdx.x || !launch.beam_steps) return;
  int ancestor = blockIdx.x;
  for (int position = length - 1; position >= prompt_length && ancestor >= 0 && ancestor < launch.num_entries;
       --position) {
    if (position < launch.num_columns) out[position] = ancestor;
    ancestor =
        launch.beam_parents[static_cast<i64>(launch.slots[ancestor]) * launch.beam_steps + position - prompt_length];
  }
}

}  // namespace

int launch_trace_beams(const Launch& launch) {
  if (!launch.num_rows) return cudaSuccess;
  const cudaLaunchConfig_t config{dim3(launch.num_rows), dim3(128), 0, static_cast<cudaStream_t>(launch.stream)};
  return cudaLaunchKernelEx(&config, trace_beams_kernel, launch);
}

}  // namespace trt_sampler
