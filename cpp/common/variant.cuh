// Which build of the kernel this is, and so what it has to be able to do. Each file in kernels/ names its own.
#pragma once

#include "common/primitives.cuh"

#ifndef TRT_SAMPLER_VARIANT
#define TRT_SAMPLER_VARIANT kStep
#endif

namespace trt_sampler {

constexpr Variant kVariant = Variant::TRT_SAMPLER_VARIANT;
constexpr bool kTablesSpill = kVariant == Variant::kSpilled;
constexpr bool kServesRecords = kVariant != Variant::kStateless;
constexpr bool kServesColumns = kVariant == Variant::kStateless || kTablesSpill;
constexpr bool kServesDrafts = kVariant != Variant::kStep;  // and processed rows, and given tokens

template <int kMode>
DEVICE bool is_mode(const Launch& launch) {
  if (kVariant == Variant::kStep) return kMode == Mode::SAMPLE;
  if (kVariant == Variant::kElect || kMode == Mode::ELECT) return kVariant == Variant::kElect && kMode == Mode::ELECT;
  return (kMode == Mode::STATELESS || kMode == Mode::ENGINE || kMode == Mode::FILTER ? kServesColumns
                                                                                     : kServesRecords) &&
         launch.batch.mode == kMode;
}

DEVICE bool has_columns(const Launch& launch) {
  return !kServesRecords || is_mode<Mode::STATELESS>(launch) || is_mode<Mode::ENGINE>(launch) ||
         is_mode<Mode::FILTER>(launch);
}

// Whether the launch draws drafts by the drafter's own noise, under no setting but the temperature, top-k and top-p.
DEVICE bool proposes_freely(const Launch& launch) {
  return is_mode<Mode::PROPOSE_TEMPERED>(launch) || is_mode<Mode::PROPOSE_FILTERED>(launch);
}
DEVICE bool proposes(const Launch& launch) { return is_mode<Mode::PROPOSE_SHARED>(launch) || proposes_freely(launch); }
DEVICE bool writes_rows(const Launch& launch) {
  return is_mode<Mode::FILTER>(launch) || is_mode<Mode::PROPOSE_FILTERED>(launch);
}
DEVICE bool is_narrow(const Launch& launch) {
  return (kVariant == Variant::kGeneral || kTablesSpill) && launch.narrow.columns;
}
DEVICE bool weighs(const Launch& launch) { return kServesDrafts && launch.batch.weighs; }
DEVICE int nodes_of(const Launch& launch) { return kServesDrafts ? launch.batch.nodes : 1; }

}  // namespace trt_sampler
