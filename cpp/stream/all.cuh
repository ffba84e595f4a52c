// The second stage: the one pass over the logits.
#pragma once

#include "prepare/all.cuh"

namespace trt_sampler {
#include "stream/chunks.cuh"
#include "stream/adjusted.cuh"
#include "stream/narrow.cuh"
#include "stream/stream.cuh"
#include "stream/collect.cuh"
#include "stream/totals.cuh"
}  // namespace trt_sampler
