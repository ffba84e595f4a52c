// The list of features, in the order of trt_sampler/features/__init__.py, and the masks that follow from it.
#pragma once

#include <utility>

// clang-format off
#include "features/processors.cuh"
#include "features/embedding_bias.cuh"
#include "features/logit_bias.cuh"
#include "features/penalties.cuh"
#include "features/count_penalties.cuh"
#include "features/bad_words.cuh"
#include "features/ngram.cuh"
#include "features/allowed_ids.cuh"
#include "features/allowed_list.cuh"
#include "features/min_tokens.cuh"
#include "features/temperature.cuh"
#include "features/min_p.cuh"
#include "features/top_k.cuh"
#include "features/top_p.cuh"
#include "features/top_p_base.cuh"
#include "features/top_p_decay.cuh"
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

constexpr u32 kAdjustingFlags = kFlagsWith<Trait::kEdits | Trait::kChangesValues> | kFlag<AllowedIds>;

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

}  // namespace trt_sampler
