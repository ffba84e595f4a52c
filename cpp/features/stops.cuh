// Whether a token ends its sequence. Every record has this feature, so it has no flag, and the header holds its stops.
#pragma once

#include "row/record.cuh"

namespace trt_sampler {

// Why this token would end the sequence, or 0, going by the stops from `first` on. End ids come before stop words.
DEVICE int finish_reason(int token, int first = 0, int stride = 1) {
#pragma unroll 1
  for (int index = first; index < row().header.num_stops; index += stride) {
    const Stop stop = stop_at(index);
    if (stop.last == token && is_due(stop)) return stop.reason;
  }
  return row().record && row().position + 1 >= row().header.max_length ? FinishReason::LENGTH : 0;
}

// The same, shared among a warp. The lesser reason wins, and 0 is the greatest.
DEVICE int finish_reason_by_warp(int token) {
  if (!kServesRecords) return 0;
  return __reduce_min_sync(kAllLanes, finish_reason(token, lane(), 32) - 1u) + 1;
}

}  // namespace trt_sampler
