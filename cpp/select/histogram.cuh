// Finds the k-th of many small numbers with one barrier: count them into bins, and let each warp search the bins.

DEVICE void clear_bins(u32 index = threadIdx.x) {
  reinterpret_cast<uint2*>(scratch().bins)[index] = {};
  if (index < 32) scratch().coarse_bins[index] = 0;
  static_assert(kBins == 2 * kThreads && kBins == 32 * 32);
}

// Clears the bins, both counters and the best score. A row starts so; the common paths rely on that, and save two
// barriers.
DEVICE void clear_scratch() {
  const u32 index = thread();
  clear_bins(index);
  if (index == 0) scratch().num_listed = scratch().num_picked = scratch().best_score = 0;
}

DEVICE void reset_scratch() {
  __syncthreads();  // an earlier search may still be reading it
  clear_scratch();
  __syncthreads();
}

DEVICE void count_in_bin(u32 bin) {
  if (bin >= kBins) return;
  atomicAdd(&scratch().bins[bin], 1);
  atomicAdd(&scratch().coarse_bins[bin / 32], 1);
}

// The bin where the running count reaches k, with the count before it and through it.
struct Crossing {
  u32 bin, before, through;

  DEVICE bool found() const { return bin < kBins; }

  // A barrier must come between the counting and this.
  static DEVICE Crossing at(u32 k) {
    const Crossing coarse = among(scratch().coarse_bins, 0, k);
    if (coarse.bin >= 32) return {kBins};
    const Crossing fine = among(scratch().bins + 32 * coarse.bin, coarse.before, k);
    return {32 * coarse.bin + fine.bin, fine.before, fine.through};
  }

 private:
  static DEVICE Crossing among(const u32* bins, u32 before, u32 k) {
    const u32 through = before + warp_inclusive_sum(bins[lane()]);
    const bool short_of = through < k;
    return {static_cast<u32>(__popc(__ballot_sync(kAllLanes, short_of))), Max::in_warp(short_of ? through : before),
            __reduce_min_sync(kAllLanes, short_of ? ~0u : through)};
  }
};
