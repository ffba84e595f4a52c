// One launch of a guard. trt_sampler/ops/guard.py says what each job does.
#pragma once

#include <cuda_runtime.h>

#include "abi/fields.h"

namespace trt_sampler {

// If the width is a multiple of 4, each of `rows` is aligned to 4 elements. `out` is dense. Strides count elements.
// A filter is a tensor with a value for each row, or where that is null one number.
struct Guard {
  enum Job { kLimit, kNormalize, kScale, kMaskBadRows, kMarkBadRows };

  TRT_SAMPLER_FIELDS((int, job) (int, dtype) (const void*, rows) (i64, num_rows) (i64, width) (i64, stride)
                     (void*, out) (int*, is_bad) (int*, tokens) (const float*, temperatures) (i64, temperature_stride)
                     (float, temperature) (const int*, top_ks) (i64, top_k_stride) (int, top_ks_are_wide) (i64, top_k)
                     (int, top_k_if_off) (const float*, top_ps) (i64, top_p_stride) (float, top_p)
                     (const i64*, offsets) (i64, offset_stride) (i64, num_offsets) (u64*, first_numbers)
                     (int*, safe_top_k) (float*, safe_top_p));
};

// It expects `device` to be current.
cudaError_t launch_guard(const Guard& guard, int device, cudaStream_t stream);

}  // namespace trt_sampler
