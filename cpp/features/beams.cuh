// A beam's settings, and the state of its search. finish/beams.cuh makes the step.
#pragma once

#include "features/feature.cuh"

namespace trt_sampler {

struct Beams {
  // clang-format off
#define FIELDS(X) \
  X(List<int>, widths) X(List<float>, hypotheses) X(int, num_widths) X(int, first_slot) X(int, num_beams) \
  X(float, length_penalty) X(float, diversity_rate) X(int, early_stopping) \
  X(float, cumulative) X(int, num_hypotheses) X(int, agreed)
  // clang-format on
  TRT_SAMPLER_FIELDS(FIELDS)
#undef FIELDS
};
TRT_SAMPLER_FEATURE(Beams, "beams", 0);

DEVICE Beams& beams_of(const Launch& launch, int slot) { return parameters<Beams>(record_of(launch, slot)); }

// Whether `slots[index]` is beam `index` of the request whose `count` slots start at `slots[0]`.
DEVICE bool is_beam_of_group(const Launch& launch, const int* slots, int index, int count) {
  if (!is_slot(launch, slots[index])) return false;
  const Beams& beams = beams_of(launch, slots[index]);
  return beams.first_slot == slots[0] && header_of(launch, slots[index]).sample == index && beams.num_beams == count;
}

}  // namespace trt_sampler
