// Forces the first tokens of the output. A forced row has one edit, which is all that is left of it.

struct Forced {
  TRT_SAMPLER_FIELDS((List<int>, forced_ids) (int, num_forced));

  DEVICE bool has_expired(int position) const { return u32(position - row().header.prompt_length) >= num_forced; }
  DEVICE void prepare() const {
    if (threadIdx.x == 0) row().forced = items(forced_ids)[row().position - row().header.prompt_length];
  }

  DEVICE void mark(const Touch& touch) const {
    if (threadIdx.x == 0) touch(row().forced, kAllowed);
  }

  DEVICE float penalize(u32, float, u32) const { return 0; }
};
TRT_SAMPLER_FEATURE(Forced, "forced",
                    kBan | Trait::kPenalizes | Trait::kExpires | Trait::kPrepares | Trait::kInEngines);

// For another feature's prepare().
DEVICE void force(int token) {
  __syncthreads();  // the flags have been read
  if (threadIdx.x == 0) row().forced = token, row().header.flags |= kFlag<Forced>;
}
