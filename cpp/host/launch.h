// A call into the library: a launch, and what only the host needs to know in order to shape it.
#pragma once

#include <cuda_runtime.h>

#include "abi/launch.h"

namespace trt_sampler {

// clang-format off
// Python gives the first four. configure() works out the rest, once for a sampler.
#define TRT_SAMPLER_HOST(X)                                                                                            \
  X(cudaStream_t, stream) X(int, device) X(int, vocab_offset) X(int, logits_width)                                     \
  X(int, tables_spill) X(int, shared_bytes) X(int, lone_shared_bytes) X(int, max_cluster) X(int, is_hopper_or_later)   \
  X(int, l2_bytes) X(i64, workspace_bytes)
TRT_SAMPLER_STRUCT(Host, TRT_SAMPLER_HOST)

#define TRT_SAMPLER_CALL(X) X(Launch, launch) X(Host, host) X(const Columns*, columns)
TRT_SAMPLER_STRUCT(Call, TRT_SAMPLER_CALL)
// clang-format on

// Both expect `call.host.device` to be current.
cudaError_t configure(Call& call);
cudaError_t launch_rows(Call call);

}  // namespace trt_sampler
