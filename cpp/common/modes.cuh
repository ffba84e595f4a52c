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

DEVICE bool is_engine(const Launch& launch) { return is_mode<Mode::ENGINE>(launch); }
DEVICE bool proposes(const Launch& launch) {
  return is_mode<Mode::PROPOSE>(launch) || is_mode<Mode::ENGINE_PROPOSE>(launch);
}
DEVICE bool verifies(const Launch& launch) { return is_mode<Mode::SAMPLE>(launch) || is_engine(launch); }
DEVICE bool verifies_by_probability(const Launch& launch) {
  return launch.drafts.acceptance == Acceptance::REJECTION || launch.drafts.acceptance == Acceptance::BLOCK;
}
DEVICE bool writes_rows(const Launch& launch) {
  return is_mode<Mode::FILTER>(launch) ||
         (!launch.route.is_plain && is_mode<Mode::PROPOSE>(launch) && launch.drafts.kind == DraftKind::FILTERED);
}
DEVICE bool is_narrow(const Launch& launch) { return launch.narrow.columns; }

}  // namespace trt_sampler
