// A block's memory, and its ways to a row's logits, record and history.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "abi/record.h"
#include "common/cluster.cuh"
#include "common/modes.cuh"
#include "common/noise.cuh"

namespace trt_sampler {
#include "row/state.cuh"
#include "row/memory.cuh"
#include "row/block.cuh"
#include "row/tables.cuh"
#include "row/edits.cuh"
#include "row/record.cuh"
#include "row/vectors.cuh"
#include "row/counts.cuh"
#include "row/history.cuh"
#include "row/workspace.cuh"
#include "row/proposals.cuh"
}  // namespace trt_sampler
