// DRY: penalises the token that would extend a repeat, the more the longer that repeat is.

struct Dry {
  TRT_SAMPLER_FIELDS((List<u32>, breaker_bitmask) (List<int>, breaker_tokens) (List<int>, breaker_offsets)
                     (int, num_breakers) (float, dry_multiplier) (float, dry_base) (int, dry_allowed)
                     (int, dry_longest) (int, dry_window));

  // Shortens `dry_longest` to the tokens after the latest breaker.
  DEVICE void prepare() {
    if (!breaker_bitmask.at && !num_breakers) return;
    const int after = greatest_in_history(window_start(min(dry_window, dry_longest)), row().position,
                                          [&](int at, int token, u32 found) -> u32 {
                                            return !found && (is_breaker(token) || ends_breaker(at)) ? at + 1 : 0;
                                          });
    if (after && threadIdx.x == 0) dry_longest = row().position - after;
  }

  DEVICE void mark(const Touch& touch) const {
    if (dry_longest < dry_allowed) return;
    touch_repeats(dry_window, dry_allowed, dry_longest,
                  {touch.pass, 0, breaker_bitmask.at ? items(breaker_bitmask) : nullptr});
  }

  // The power is in double, so that it rounds as the reference's does.
  DEVICE float at_level(float value, int level) const {
    double penalty = dry_multiplier, factor = dry_base;
#pragma unroll 1
    for (int power = level - 1; power; power /= 2, factor *= factor) penalty *= power % 2 ? factor : 1;
    return value > -INFINITY ? fmaxf(value - fminf(penalty, FLT_MAX), -FLT_MAX) : value;
  }

 private:
  DEVICE bool is_breaker(u32 id) const {
    return breaker_bitmask.at && id < shared_launch().table.vocab_size && has_bit(items(breaker_bitmask), id);
  }

  // Bisects the longer breakers. They are stored backwards and sorted, and none begins with another.
  DEVICE bool ends_breaker(int at) const {
    const int *offsets = items(breaker_offsets), earliest = window_start(dry_window);
#pragma unroll 1
    for (int first = 0, end = num_breakers; first < end;) {
      const int middle = (first + end) / 2, stop = __ldg(offsets + middle + 1);
      int order = 0;
#pragma unroll 1
      for (int i = __ldg(offsets + middle), back = at; !order && i < stop; ++i, --back)
        order = (back < earliest ? -1 : token_at(back)) - __ldg(items(breaker_tokens) + i);
      if (!order) return true;
      order > 0 ? first = middle + 1 : end = middle;
    }
    return false;
  }
};
TRT_SAMPLER_FEATURE(Dry, "dry", Trait::kEdits | Trait::kChangesValues | Trait::kPrepares | Trait::kInEngines);
