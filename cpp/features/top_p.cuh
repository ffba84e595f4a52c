// Keeps the fewest best tokens whose share of the mass reaches p. select/kept.cuh and select/nucleus.cuh find them.

struct TopP {
  TRT_SAMPLER_FIELDS((float, top_p));

  DEVICE Use settle(int) const { return !(top_p > 0) ? kGreedy : top_p < 1 ? kOn : kOff; }

  // A token is kept if the mass ahead of it is less than this.
  DEVICE Mass target(Mass total) const { return share_of(total, top_p); }
};
TRT_SAMPLER_FEATURE(TopP, "top_p", kFilter | Trait::kSuitsShards | Trait::kFast | Trait::kFromTensors);
