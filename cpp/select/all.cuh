// The third stage: the filters and the draw, from the few strips that can matter.
#pragma once

#include "stream/all.cuh"

namespace trt_sampler {
#include "select/histogram.cuh"
#include "select/sort.cuh"
#include "select/strips.cuh"
#include "select/passes.cuh"
#include "select/cutoff.cuh"
#include "select/top.cuh"
#include "select/kept.cuh"
#include "select/nucleus.cuh"
#include "select/race.cuh"
#include "select/draw.cuh"
#include "select/lazy.cuh"
#include "select/refine.cuh"
}  // namespace trt_sampler
