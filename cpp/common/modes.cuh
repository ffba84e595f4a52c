// What a launch is for.
#pragma once

#include "common/primitives.cuh"

namespace trt_sampler {

template <int kMode>
DEVICE bool is_mode(const Launch& launch) {
  return launch.batch.mode == kMode;
}

// Whether its rows take their settings from the caller's tensors, and not from records.
DEVICE bool has_tensor_params(const Launch& launch) { return launch.batch.mode >= Mode::STATELESS; }

// Whether it draws drafts by the drafter's own noise, under no setting but the temperature, top-k and top-p.
DEVICE bool proposes_freely(const Launch& launch) {
  return is_mode<Mode::PROPOSE_TEMPERED>(launch) || is_mode<Mode::PROPOSE_FILTERED>(launch);
}
DEVICE bool proposes(const Launch& launch) { return is_mode<Mode::PROPOSE_SHARED>(launch) || proposes_freely(launch); }
DEVICE bool writes_rows(const Launch& launch) {
  return is_mode<Mode::FILTER>(launch) || is_mode<Mode::PROPOSE_FILTERED>(launch);
}
DEVICE bool is_narrow(const Launch& launch) { return launch.narrow.columns; }
DEVICE bool weighs(const Launch& launch) { return launch.batch.weighs; }

}  // namespace trt_sampler
