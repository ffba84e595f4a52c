// Lowers top-p with each token since the last reset id.

struct TopPDecay {
  TRT_SAMPLER_FIELDS((u64, latest_reset) (List<int>, reset_ids) (int, num_reset_ids) (float, top_p_decay)
                     (float, top_p_min));

  // Replaces the row's top-p by its value at this position.
  DEVICE void prepare() const {
    const int first = row().header.prompt_length;
    const auto add_ids = [&](IdFilter filter) { filter.add(items(reset_ids), num_reset_ids); };
    const auto after = [&](int at, int token, u32 found) -> u32 { return at >= found && resets(token) ? at + 1 : 0; };
    const int since = num_reset_ids ? greatest_by_memo(latest_reset, first, add_ids, after) : 0;
    __syncthreads();  // the flags have been read
    if (threadIdx.x) return;
    float& top_p = parameters<TopP>().top_p;
    top_p = fmaxf(top_p * powf(top_p_decay, row().position - max(since, first)), top_p_min);
    if (top_p >= 1) row().header.flags &= ~kFlag<TopP>;
  }

 private:
  DEVICE bool resets(int token) const {
    return __ldg(items(reset_ids) + lower_bound(items(reset_ids), num_reset_ids - 1, token)) == token;
  }
};
TRT_SAMPLER_FEATURE(TopPDecay, "top_p_decay", kFilter | Trait::kSuitsShards | Trait::kPrepares);
