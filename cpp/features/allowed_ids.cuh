// The tokens that a request allows, as a bitmask. It is read beside a grammar's: see prepare/reader.cuh.
#pragma once

#include "features/feature.cuh"

namespace trt_sampler {

struct AllowedIds {
#define FIELDS(X) X(List<u32>, allowed_bitmask)
  TRT_SAMPLER_FIELDS(FIELDS)
#undef FIELDS
};
TRT_SAMPLER_FEATURE(AllowedIds, "allowed_ids", 0);

}  // namespace trt_sampler
