// A bias for a few tokens, whose ids are distinct.

struct LogitBias {
  TRT_SAMPLER_FIELDS((List<int>, bias_ids) (List<float>, biases) (int, num_biases));

  DEVICE Use settle(int) const { return num_biases > 0 ? kOn : kOff; }

  DEVICE void mark(const Touch& touch) const { touch.each(items(bias_ids), num_biases, kBiased); }
};
TRT_SAMPLER_FEATURE(LogitBias, "logit_bias", Trait::kEdits | Trait::kChangesValues | Trait::kFromTensors);
