// Keeps the tokens with a probability of epsilon or more, and the best one's ties.

struct EpsilonCutoff {
  TRT_SAMPLER_FIELDS((float, epsilon_cutoff));

  DEVICE Use settle(int) const { return epsilon_cutoff > 0 ? kOn : kOff; }

  template <class Set>
  DEVICE void refine(Set set) const {
    set.keep_from(logf(epsilon_cutoff));
  }
};
TRT_SAMPLER_FEATURE(EpsilonCutoff, "epsilon_cutoff", kLateFilter);
