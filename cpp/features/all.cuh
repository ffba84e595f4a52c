// The list of features, in the order of trt_sampler/features/__init__.py, and the masks that follow from it.
#pragma once

#include <utility>

#include "row/all.cuh"

namespace trt_sampler {

#include "features/feature.cuh"

// A feature's place here gives it its flag. It may use the features before it.
#include "features/processors.cuh"
#include "features/embedding_bias.cuh"
#include "features/logit_bias.cuh"
#include "features/penalties.cuh"
#include "features/dry.cuh"
#include "features/bad_words.cuh"
#include "features/ngram.cuh"
#include "features/allowed_ids.cuh"
#include "features/min_tokens.cuh"
#include "features/forced.cuh"
#include "features/repetition.cuh"
#include "features/thinking.cuh"
#include "features/temperature.cuh"
#include "features/top_n_sigma.cuh"
#include "features/min_p.cuh"
#include "features/top_k.cuh"
#include "features/top_p.cuh"
#include "features/top_p_base.cuh"
#include "features/top_p_decay.cuh"
#include "features/typical_p.cuh"
#include "features/epsilon_cutoff.cuh"
#include "features/eta_cutoff.cuh"
#include "features/xtc_probability.cuh"
#include "features/temperature_last.cuh"
#include "features/watermark.cuh"
#include "features/stops.cuh"
#include "features/scores.cuh"
#include "features/beams.cuh"

constexpr int kNumFeatures = __COUNTER__ - kFirstCount;
constexpr int kParametersEnd = Listed<kNumFeatures - 1>::kEnd;
using EachFeature = std::make_integer_sequence<int, kNumFeatures>;

template <int... kIndices>
constexpr Flags flags_with(u32 traits, std::integer_sequence<int, kIndices...>) {
  return ((Listed<kIndices>::kTraits & traits ? Listed<kIndices>::kFlag : 0) | ...);
}

// The flags of the features that have any of these traits.
template <u32 kTraits>
constexpr Flags kFlagsWith = flags_with(kTraits, EachFeature{});

constexpr Flags kAdjustingFlags = kFlagsWith<Trait::kEdits | Trait::kChangesValues> & ~kFlag<Forced>;

// Calls visit(parameters, flag) for each feature that has the trait and is among `flags`, in the list's order.
template <u32 kTrait, int kIndex = 0, class Visit>
DEVICE void for_each_feature(Flags flags, Visit visit, void* record = &row()) {
  if constexpr (kIndex < kNumFeatures) {
    using Next = Listed<kIndex>;
    if constexpr (Next::kFlag & kFlagsWith<kTrait>) {
      if (flags & Next::kFlag) visit(parameters<typename Next::Feature>(record), Next::kFlag);
    }
    for_each_feature<kTrait, kIndex + 1>(flags, visit, record);
  }
}

template <class F>
DEVICE_CALL void prepare() {
  parameters<F>().prepare();
}

// The whole block calls it, before the stream. A forced token is then the only one, whatever else would adjust the row.
DEVICE_CALL void prepare_features() {
  const Flags flags = row().header.flags;
  for_each_feature<Trait::kPrepares>(
      flags, [](auto& feature, Flags) { __syncthreads(), prepare<std::decay_t<decltype(feature)>>(); });
  __syncthreads();
  if (!has<Forced>()) return;
  update_shared([] {
    Plan& plan = row().plan;
    row().header.flags &= ~kAdjustingFlags, row().bitmask = row().allowed = nullptr, row().processed = nullptr;
    plan.adjusted = plan.has_edits = true, plan.is_dense = plan.looks_up_counts = plan.lazy_penalties = false;
    plan.has_preliminaries |= plan.sums_kept;
  });
}

}  // namespace trt_sampler
