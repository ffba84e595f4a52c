// The list of features, in the order of trt_sampler/features/__init__.py, and the masks that follow from it.
#pragma once

#include <utility>

// clang-format off
#include "features/processors.cuh"
#include "features/embedding_bias.cuh"
#include "features/logit_bias.cuh"
#include "features/penalties.cuh"
#include "features/count_penalties.cuh"
#include "features/dry.cuh"
#include "features/bad_words.cuh"
#include "features/ngram.cuh"
#include "features/allowed_ids.cuh"
#include "features/allowed_list.cuh"
#include "features/min_tokens.cuh"
#include "features/forced.cuh"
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
#include "features/repetition.cuh"
#include "features/scores.cuh"
#include "features/beams.cuh"
// clang-format on

namespace trt_sampler {

constexpr int kNumFeatures = __COUNTER__ - kFirstCount;
constexpr int kParametersEnd = Listed<kNumFeatures - 1>::kEnd;
using EachFeature = std::make_integer_sequence<int, kNumFeatures>;

template <int... kIndices>
constexpr u32 flags_with(u32 traits, std::integer_sequence<int, kIndices...>) {
  return ((Listed<kIndices>::kIsServed && Listed<kIndices>::kTraits & traits ? Listed<kIndices>::kFlag : 0) | ...);
}

// The flags of the features that have any of these traits.
template <u32 kTraits>
constexpr u32 kFlagsWith = flags_with(kTraits, EachFeature{});

constexpr u32 kAdjustingFlags = kFlagsWith<Trait::kEdits | Trait::kChangesValues> & ~kFlag<Forced> | kFlag<AllowedIds>;

// Calls visit(parameters, flag) for each feature that has the trait and is among `flags`, in the list's order.
template <u32 kTrait, int kIndex = 0, class Visit>
DEVICE void for_each_feature(u32 flags, Visit visit, void* record = &row()) {
  if constexpr (kIndex < kNumFeatures) {
    using Next = Listed<kIndex>;
    if constexpr (Next::kFlag & kFlagsWith<kTrait>) {
      if (flags & Next::kFlag) visit(parameters<typename Next::Feature>(record), Next::kFlag);
    }
    for_each_feature<kTrait, kIndex + 1>(flags, visit, record);
  }
}

// Makes this token the only one of the row, whatever else would adjust it. The whole block calls it, before the stream.
DEVICE void force(int token) {
  __syncthreads();  // the flags have been read
  if (threadIdx.x) return;
  row().forced = token, row().header.flags = row().header.flags & ~kAdjustingFlags | kFlag<Forced>;
  row().bitmask = row().allowed = nullptr, row().processed = nullptr;
  row().plan.adjusted = row().plan.has_edits = true, row().plan.is_dense = row().plan.is_bounded = false;
}

DEVICE_CALL void prepare_features() {
  const u32 flags = row().header.flags;
  __syncthreads();  // the flags and the plan have been read
  for_each_feature<Trait::kPrepares>(flags, [](auto& feature, u32) { feature.prepare(), __syncthreads(); });
}

}  // namespace trt_sampler
