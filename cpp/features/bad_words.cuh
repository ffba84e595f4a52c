// Bans the token that would complete a bad word. Word i is the tokens from offset i up to offset i + 1.

struct BadWords {
  TRT_SAMPLER_FIELDS((List<int>, bad_tokens) (List<int>, bad_offsets) (int, num_bad_words) (int, bad_words_from)
                     (int, bad_tokens_width));

  DEVICE Use settle(int) const { return num_bad_words > 0 ? kOn : kOff; }

  DEVICE void mark(const Touch& touch) const {
    FOR_BLOCK (index, num_bad_words) {
      const int start = __ldg(items(bad_offsets) + index), end = __ldg(items(bad_offsets) + index + 1);
      if (start < 0 || end <= start || end > bad_tokens_width) continue;  // only an engine's can be so
      const int* tokens = items(bad_tokens);
      if (ends_with(tokens + start, end - 1 - start, max(bad_words_from, 0))) touch(__ldg(tokens + end - 1), kBanned);
    }
  }
};
TRT_SAMPLER_FEATURE(BadWords, "bad_words", kBan | Trait::kFromTensors);
