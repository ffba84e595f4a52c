// Bans the token that would complete a bad word. Word i is the tokens from offset i up to offset i + 1.
#pragma once

#include "features/feature.cuh"

namespace trt_sampler {

struct BadWords {
#define FIELDS(X) X(List<int>, bad_tokens) X(List<int>, bad_offsets) X(int, num_bad_words) X(int, bad_words_from)
  TRT_SAMPLER_FIELDS(FIELDS)
#undef FIELDS

  DEVICE Use settle(int) const { return num_bad_words > 0 ? kOn : kOff; }

  template <class Touch>
  DEVICE void mark(Touch touch) const {
#pragma unroll 1
    for (int index = threadIdx.x; index < num_bad_words; index += kThreads) {
      const int start = __ldg(items(bad_offsets) + index),
                before_last = __ldg(items(bad_offsets) + index + 1) - start - 1;
      const int* word = items(bad_tokens) + start;
      if (before_last >= 0 && ends_with(word, before_last, bad_words_from)) touch(__ldg(word + before_last), kBanned);
    }
  }
};
TRT_SAMPLER_FEATURE(BadWords, "bad_words", kBan | Trait::kFromColumns);

}  // namespace trt_sampler
