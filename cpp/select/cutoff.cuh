// The general selection, for kept sets too wide for the list: exact, and bounded at nine passes.
//
// Each pass makes a histogram of count or mass over a range of keys, and narrows the range to the bin where the
// running total reaches the target. Once the range fits the list, the passes run on the list; two is usual.

// One bin a thread; bin 0 holds the greatest keys.
struct Binning {
  Key low, high;
  int shift;
  float per_width = 0, top_bin = 0;  // when the bins are even in value

  static DEVICE Binning by_key(Key low, Key high) { return {low, high, max(64 - __clzll(high - low) - 9, 0)}; }

  // Bins even in key are mostly spent on values near 0, so the first pass takes bins even in value. Their width
  // is a power of two, which makes the edges exact. The last bin takes all that lies further down.
  static DEVICE Binning by_value(Key low, Key high, float range) {
    Binning binning = by_key(low, high);
    const float per_width = __uint_as_float(__float_as_uint(kThreads / range) & 0x7f800000u);
    const float top_bin = floorf(__fmul_rd(value_of(high), per_width));
    if (per_width > 0x1p-60f && per_width < 0x1p60f && fabsf(top_bin) < 0x1p22f)
      binning.per_width = per_width, binning.top_bin = top_bin;
    return binning;
  }

  DEVICE int bin(Key key) const {
    if (!per_width) return (high - key) >> shift;
    return fminf(top_bin - floorf(__fmul_rd(value_of(key), per_width)), kThreads - 1);
  }

  // The least key of a bin.
  DEVICE Key edge(int bin) const {
    if (bin == kThreads - 1) return low;
    if (per_width) return max(low, floor_at(ordered((top_bin - bin) / per_width)));
    const Key below = (static_cast<Key>(bin + 1) << shift) - 1;
    return below < high - low ? high - below : low;
  }
};

// Shared memory has no native 64-bit add.
DEVICE void add_to_bin(int bin, Mass weight) {
  const u32 low = weight, before = atomicAdd(&scratch().bins[bin], low);
  const u32 high = (weight >> 32) + (before + low < low);
  if (high) atomicAdd(&scratch().bins[kThreads + bin], high);
}

// An order of the tokens. rank(token) is a key, or 0, and no token below floor_for(low) has a rank of `low` or more.
struct BestFirst {
  DEVICE Key top(Strips strips) const { return make_key(strips.top, 0); }
  DEVICE Key rank(Key token) const { return token; }
  DEVICE Key floor_for(Key low) const { return low; }
};

// The greatest floor, not below `floor`, that keeps tokens whose count or mass is at least `target`. It overwrites the
// list, unless its first `listed` keys already include every token that reaches `floor`.
template <class Order = BestFirst>
DEVICE_CALL Key find_cutoff(Strips strips, Key floor, Mass target, bool by_mass, Order order = {},
                            int listed = INT_MAX) {
  const Softmax softmax = row().softmax();
  const Key top = order.top(strips);
  // Weights vanish 30 temperatures below the top, and logits rarely spread over more than 64.
  const float spread = fminf(by_mass ? 30 / softmax.inverse_temperature : 64, value_of(top) - value_of(floor));
  Binning binning = Binning::by_value(floor, top, spread);
  while (binning.low < binning.high) {
    __syncthreads();  // the bins may still be being read
    scratch().bins[threadIdx.x] = scratch().bins[kThreads + threadIdx.x] = 0;
    Key greatest = 0, least_inverted = 0;
    Mass run = 0;  // neighbours often share a bin, and one add serves them all
    int run_bin = 0;
    const auto count = [&](Key token) {
      const Key key = order.rank(token);
      if (key < binning.low || key > binning.high) return false;
      const int bin = binning.bin(key);
      if (bin != run_bin && run) add_to_bin(run_bin, run), run = 0;
      run_bin = bin, run += by_mass ? softmax.mass(value_of(token)) : 1;
      greatest = max(greatest, key), least_inverted = max(least_inverted, ~key);
      return true;
    };
    if (listed <= kListCapacity) {
      __syncthreads();  // the bins are clear
      FOR_BLOCK (index, listed) count(scratch().list[index]);
    } else {
      bool overflowed = false;
      for_vectors(strips, pick_afresh(strips, order.floor_for(binning.low)), [&](const Floats& values, u32 first) {
        FOR_UNROLLED (i, kVector) {
          const Key key = make_key(values[i], first + i);
          if (!count(key) || overflowed) continue;
          const int at = atomicAdd(&scratch().num_listed, 1);
          overflowed = at >= kListCapacity;
          if (!overflowed) scratch().list[at] = key;
        }
      });
    }
    if (run) add_to_bin(run_bin, run);
    greatest = block_reduce<Max>(greatest);
    const Key least = ~block_reduce<Max>(least_inverted);
    if (listed > kListCapacity) listed = scratch().num_listed;

    Mass total;
    const Mass weight = static_cast<Mass>(scratch().bins[kThreads + threadIdx.x]) << 32 | scratch().bins[threadIdx.x];
    const Mass before = block_exclusive_sum(weight, total);
    if (total < target) return binning.low;
    const bool crosses = before < target && before + weight >= target;
    const int bin = block_reduce<Max>(crosses ? threadIdx.x : 0u);
    target -= block_reduce<Max>(crosses ? before : 0);
    binning = Binning::by_key(max(binning.edge(bin), least), bin ? min(binning.edge(bin - 1) - 1, greatest) : greatest);
  }
  return binning.low;
}
