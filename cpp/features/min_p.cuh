// Keeps the tokens that are at least `min_p` times as likely as the best.

struct MinP {
  TRT_SAMPLER_FIELDS((float, min_p));

  DEVICE Use settle(int) const { return !(min_p < 1) ? kGreedy : min_p > 0 ? kOn : kOff; }

  // Rounding up makes `logit >= floor` the exact comparison.
  DEVICE Key floor(float top) const {
    return floor_at(ordered(__fadd_ru(top, row().filter_temperature * logf(min_p))));
  }
};
TRT_SAMPLER_FEATURE(MinP, "min_p",
                    kFilter | Trait::kRaisesFloor | Trait::kSuitsShards | Trait::kFast | Trait::kFromTensors);
