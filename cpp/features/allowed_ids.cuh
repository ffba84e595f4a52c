// The tokens that a request allows. A record has a bitmask, which the plan sets beside a grammar's. An engine has a
// list of ids: each becomes an edit, and all others are banned.

struct AllowedIds {
  TRT_SAMPLER_FIELDS((List<u32>, allowed_bitmask) (List<int>, allowed_ids) (int, num_allowed));

  DEVICE Use settle(int) const { return num_allowed > 0 ? kOn : kOff; }
  DEVICE void mark(const Touch& touch) const { touch.each(items(allowed_ids), num_allowed, kAllowed); }
  DEVICE float penalize(u32, float value, u32 tally) const { return tally & kAllowed ? value : -INFINITY; }
};
TRT_SAMPLER_FEATURE(AllowedIds, "allowed_ids", kBan | Trait::kPenalizes | Trait::kFromTensors);
