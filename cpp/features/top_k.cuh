// Keeps the best k tokens. select/top.cuh finds them.

struct TopK {
  TRT_SAMPLER_FIELDS((int, top_k));

  DEVICE Use settle(int vocab_size) const {
    return top_k == 1 ? kGreedy : top_k > 0 && top_k < vocab_size ? kOn : kOff;
  }
};
TRT_SAMPLER_FEATURE(TopK, "top_k", kFilter | Trait::kSuitsShards | Trait::kFast | Trait::kFromTensors);

// The row's k, or 0.
DEVICE int top_k() { return has<TopK>() ? parameters<TopK>().top_k : 0; }
