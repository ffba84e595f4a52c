// Bans the token that would complete a bad word. Word i is the tokens from offset i up to offset i + 1.

struct BadWords {
  TRT_SAMPLER_FIELDS((List<int>, bad_tokens) (List<int>, bad_offsets) (int, num_bad_words) (int, bad_words_from)
                     (int, bad_tokens_width));

  DEVICE Use settle(int) const { return num_bad_words > 0 ? kOn : kOff; }

  DEVICE void mark(const Touch& touch) const {
#pragma unroll 1
    for (int index = threadIdx.x; uniform(index < num_bad_words); index += kThreads) {
      const int* offsets = items(bad_offsets) + min(index, num_bad_words - 1);
      const int start = __ldg(offsets), end = __ldg(offsets + 1);
      const bool is_word =
          index < num_bad_words && start >= 0 && end > start && end <= bad_tokens_width;  // an engine's may not be
      if (ends_with_in_warp(items(bad_tokens) + start, is_word ? end - 1 - start : -1, max(bad_words_from, 0)))
        touch(__ldg(items(bad_tokens) + end - 1), kBanned);
    }
  }
};
TRT_SAMPLER_FEATURE(BadWords, "bad_words", kBan | Trait::kFromTensors);
