// Draws among the shards' nominations and commits, with a block for each node.
#define TRT_SAMPLER_VARIANT kElect
#include "finish/verdict.cuh"
#include "prepare/open.cuh"

namespace trt_sampler {

__global__ __launch_bounds__(kThreads, 2) void elect_kernel(const __grid_constant__ Launch launch) {
  const Location at = Location::of(launch, blockIdx.x);
  clear_scratch();
  await_previous_kernel();
  if (is_warp(0)) {
    read_row_from_record(launch, at, prepare_row(launch, at));
    settle_row(launch);
  }
  __syncthreads();
  admit_next_kernel();
  if (row().plan.prepares) prepare_features();
  clear_outputs(launch);
  __syncthreads();
  if (!row().plan.active) return;
  const int token = elect(launch);
  set_verdict(launch, {token, false, max(-token, 0)});
  commit(launch);
}

template <>
const void* kernel_of<kVariant>() {
  return reinterpret_cast<const void*>(elect_kernel);
}

}  // namespace trt_sampler
