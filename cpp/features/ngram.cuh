// Bans each token that would repeat an n-gram of the prompt and output.

struct Ngram {
  TRT_SAMPLER_FIELDS((int, ngram) (int, ngram_window));

  DEVICE void mark(const Touch& touch) const { touch_repeats(ngram_window, ngram - 1, 0, {touch.pass, kBanned}); }
};
TRT_SAMPLER_FEATURE(Ngram, "ngram", kBan | Trait::kInEngines);
