// Keeps the fewest tokens of mass p whose surprise is nearest to the entropy, and their ties.

struct TypicalP {
  TRT_SAMPLER_FIELDS((float, typical_p));

  DEVICE Use settle(int) const { return typical_p < 1 ? kOn : kOff; }

  template <class Set>
  DEVICE void refine(Set set) const {
    set.keep_typical(typical_p);
  }
};
TRT_SAMPLER_FEATURE(TypicalP, "typical_p", kLateFilter | Trait::kNeedsEntropy);
