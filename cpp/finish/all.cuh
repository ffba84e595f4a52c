// The last stage: verification, scores and the commit.
#pragma once

#include "select/all.cuh"

namespace trt_sampler {
#include "finish/outputs.cuh"
#include "finish/kept_sets.cuh"
#include "finish/scores.cuh"
#include "finish/commit.cuh"
#include "finish/beams.cuh"
#include "finish/proposals.cuh"
#include "finish/filtered.cuh"
#include "finish/rejection.cuh"
#include "finish/shards.cuh"
#include "finish/verdict.cuh"
#include "finish/finish.cuh"
}  // namespace trt_sampler
