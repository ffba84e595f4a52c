// The first stage: opening and planning a row, and working out its edits.
#pragma once

#include "features/all.cuh"

namespace trt_sampler {
#include "prepare/columns.cuh"
#include "prepare/proposals.cuh"
#include "prepare/drafts.cuh"
#include "prepare/reader.cuh"
#include "prepare/edits.cuh"
#include "prepare/plan.cuh"
#include "prepare/open.cuh"
}  // namespace trt_sampler
