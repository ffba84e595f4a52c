// Keeps the logits within n standard deviations of the best.

struct TopNSigma {
  TRT_SAMPLER_FIELDS((float, top_n_sigma));

  DEVICE Use settle(int) const { return top_n_sigma >= 0 ? kOn : kOff; }

  // Turns n into a distance, which floor() needs.
  DEVICE void scale(float deviation) { top_n_sigma = deviation > 0 ? top_n_sigma * deviation : 0; }
  DEVICE Key floor(float top) const { return floor_at(ordered(__fsub_ru(top, top_n_sigma))); }
};
TRT_SAMPLER_FEATURE(TopNSigma, "top_n_sigma", kFilter | Trait::kRaisesFloor | Trait::kFromTensors);
