// A call into the library: a launch, and what only the host needs to know in order to shape it.
#pragma once

#include <cuda_runtime.h>

#include "host/outputs.h"

namespace trt_sampler {

// Python gives the first five, and configure() works out the rest, once for a sampler. A `shared_limit` other than 0
// is the most shared memory that a block may take, so that a test can run as a smaller GPU would.
struct Host {
  TRT_SAMPLER_FIELDS((cudaStream_t, stream) (int, device) (int, vocab_offset) (int, logits_width) (int, shared_limit)
                     (int, shared_bytes) (int, lone_shared_bytes) (int, max_cluster) (int, is_hopper_or_later)
                     (int, l2_bytes) (i64, workspace_bytes));
};

struct Call {
  TRT_SAMPLER_FIELDS((Launch, launch) (Host, host) (StepTensors, step) (EngineTensors, results) (FieldSources, columns));
};

// These expect `call.host.device` to be current.
cudaError_t configure(Call& call);
cudaError_t launch_rows(Call call);
// For `count` slots that have penalties: those in `slots`, or `first_slot` if that is null.
cudaError_t launch_count_tokens(const Launch& launch, const i64* slots, int first_slot, int count, cudaStream_t stream);
cudaError_t launch_trace_beams(const Launch& launch, int* indirection, int beams, int width, cudaStream_t stream);

}  // namespace trt_sampler
