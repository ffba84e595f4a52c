// The best token, and the best k. The k best tokens lie in the k best strips, so only those are re-read.

constexpr u32 kMostTried = kFewStrips * 3 / 4;  // the greatest k whose strips the block can usually read at once

// The lowest id among equal maxima, found by one warp: the first chunk that has it, then its strips in order.
DEVICE int best_token(u32 top, View view = kAdjusted) {
  u32 chunk = ~0u;
  for_summaries([&](ChunkSummary summary, u32 index) { chunk = min(chunk, summary.top == top ? index : ~0u); }, view);
  const u32 first_strip = __reduce_min_sync(kAllLanes, chunk) * kStripsPerChunk;
  const Reader reader(view);
#pragma unroll 1
  for (u32 strips = __ballot_sync(kAllLanes, Tables::of_row(view).best(kAdjusted)[first_strip + lane()] == top >> 16);
       strips; strips &= strips - 1) {
    const u32 first = (first_strip + __ffs(strips) - 1) * kStrip;
    const u32 equal = __ballot_sync(kAllLanes, reader[first + lane()] == unordered(top));
    if (equal) return first + __ffs(equal) - 1;
  }
  return -1;
}

// Bins that are even in value, counted down from the row's top.
struct ValueBins {
  float top, per_unit;

  DEVICE u32 of(float value) const { return __float2uint_rz((top - value) * per_unit); }
  // Every value in this bin or an earlier one reaches it, whatever the rounding.
  DEVICE Key floor_through(u32 bin) const {
    return max(kAnyFinite, floor_at(ordered(__fsub_rd(top, __fdividef(bin + 1.01f, per_unit)))));
  }
};

// Counts each strip into bin_of(entry, strip).
template <class BinOf>
DEVICE void count_strips(Strips strips, BinOf bin_of) {
  for_own_entries(strips, [&](const Entries& entries) {
    FOR_UNROLLED (i, Entries::kCount)
      if (entries[i] >= kOrderedLowest >> 16) count_in_bin(bin_of(entries[i], entries.strip(i)));
  });
  __syncthreads();
}

// Lists the tokens that reach `floor`, from any state of the scratch. It leaves the bins alone.
DEVICE_CALL int list_afresh(Strips strips, Key floor) {
  const Picked picked = pick_afresh(strips, floor);
  return picked.count > kFewStrips ? list_from_many(strips, picked, floor) : list_from_few(strips.view, picked, floor);
}

DEVICE_CALL int list_by_cutoff(Strips strips, u32 k, Key floor) {
  return min(list_afresh(strips, best_by_count(strips, floor, k).floor), kListCapacity);
}

// Counts tokens instead of strips, for rows whose best tokens share their strips, or that have fewer than k strips.
DEVICE_CALL int list_best_of_crowd(Strips strips, u32 k, Key floor) {
  const float top = unordered(strips.top), least = value_of(floor);
  const ValueBins bins{top, (kBins - 1) / fminf(fmaxf(top - least, 1e-6f), 64)};
  reset_scratch();
  for_reaching(strips, floor, [&](const auto& vector, u32) {
    FOR_UNROLLED (i, kVector)
      if (vector[i] > -INFINITY) count_in_bin(bins.of(vector[i]));
  });
  __syncthreads();
  const Crossing crossing = Crossing::at(k);
  if (crossing.found()) floor = max(floor, bins.floor_through(crossing.bin));
  const int count = !crossing.found() || crossing.through <= kListCapacity ? list_afresh(strips, floor) : INT_MAX;
  return count <= kListCapacity ? count : list_by_cutoff(strips, k, floor);
}

// For rows whose k-th best strip is far below the best, or tied with many others.
DEVICE_CALL int list_best_slowly(Strips strips, u32 k, Key floor) {
  constexpr int kFineBits = 6;  // 1,024 coarse bins cover all 16 bits
  u32 entry = strips.top >> 16;
  reset_scratch();
  count_strips(strips, [&](u32 other, u32) { return (entry - other) >> kFineBits; });
  const Crossing coarse = Crossing::at(k);
  if (coarse.found()) {
    entry -= coarse.bin << kFineBits;
    reset_scratch();
    count_strips(strips, [&](u32 other, u32) { return entry - other; });
    const Crossing fine = Crossing::at(k - coarse.before);
    entry -= fine.bin;
    floor = max(floor, floor_at(entry << 16));

    // Ties go to the lowest ids, so try the first few tied strips, as if they were full of ties, and then more.
    const u32 tied_value = entry == strips.top >> 16 ? strips.top : Strips::on_grid(entry);
    const u32 needed = k - coarse.before - fine.before, strip_shift = max(27 - __clz(row().num_chunks - 1), 0);
    reset_scratch();
    count_strips(strips, [&](u32 other, u32 strip) { return other == entry ? strip >> strip_shift : kBins; });
    for (u32 tried = needed / kStrip + 1;;) {
      const u32 end_strip = (Crossing::at(tried).bin + 1) << strip_shift;
      const Key guess = max(floor, make_key(tied_value, end_strip * kStrip - 1));
      const int count = list_afresh(strips, guess);
      if (count > kListCapacity) return list_best_of_crowd(strips, k, guess);
      if (count >= k || guess == floor) return count;
      if (tried >= needed) break;
      const u32 found = max(count - static_cast<int>(k - needed), 1);  // about how many ties those strips held
      tried = min(max(tried * needed / found, tried) * 3 / 2 + 4, needed);
    }
  }
  return list_best_of_crowd(strips, k, floor);
}

// A model's k-th logit is within 32 of its best.
DEVICE ValueBins bins_for_best(Strips strips) { return {unordered(strips.top), 32}; }

// A floor that k tokens reach, and few more, from one histogram of the strips. It is 0 for a row where that is not
// enough, and takes in all of a row that a mask has left too few strips. Up to a k of `few` it counts only each
// thread's best strip. The scratch must be clear.
DEVICE Key floor_for_best(Strips strips, u32 k, u32 few = kThreads / 4) {
  const ValueBins bins = bins_for_best(strips);
  const auto bin_of = [&](u32 entry, u32) { return min(bins.of(unordered(entry << 16)), kBins - 1); };
  if (LIKELY(k <= few)) {
    u32 best = 0;
    for_own_entries(strips, [&](const Entries& entries) { best = max(best, entries.greatest()); });
    if (best >= kOrderedLowest >> 16) count_in_bin(bin_of(best, 0));
    __syncthreads();
  } else {
    count_strips(strips, bin_of);
  }
  const Crossing crossing = Crossing::at(k);
  if (UNLIKELY(!crossing.found())) return kAnyFinite;
  return crossing.bin < kBins - 1 && crossing.through <= k + k / 4 + 64 ? bins.floor_through(crossing.bin) : 0;
}

// Lists the best tokens that reach `floor`, in any order: k of them or more, if there are that many. Returns their
// count. The scratch must be clear.
DEVICE int list_best(Strips strips, u32 k, Key floor) {
  if (UNLIKELY(k > kListCapacity * 7 / 8)) return list_by_cutoff(strips, k, floor);  // there is no room for a few more
  const Key enough = floor_for_best(strips, k), least = max(floor, enough);
  if (UNLIKELY(!enough)) return list_best_slowly(strips, k, floor);
  const int count = list_from_many(strips, pick_reaching(strips, least, false), least);
  return UNLIKELY(count > kListCapacity) ? list_best_of_crowd(strips, k, least) : count;
}

constexpr int kTooMany = kListCapacity + 1, kNoFloor = kTooMany + 1;

// The same, but quicker, for a k up to kMostTried. Where it would need a call, whose registers the usual step would
// have to spill for, it gives up, and returns a count past the capacity that says why.
DEVICE int try_list_best(Strips strips, u32 k, Key floor) {
  const Key enough = floor_for_best(strips, k, ~0u), least = max(floor, enough);
  if (UNLIKELY(!enough)) return kNoFloor;
  const Picked picked = pick_reaching(strips, least, false);
  return UNLIKELY(picked.count > kFewStrips) ? kTooMany : min(list_from_few(strips.view, picked, least), kTooMany);
}

// Cuts the list down to its best k keys that reach `floor`, and few more. The bins must be clear.
DEVICE int shorten_list(int count, ValueBins bins, u32 k, Key floor) {
  Key keys[kListCapacity / kThreads];
  FOR_UNROLLED (i, kListCapacity / kThreads) {
    keys[i] = threadIdx.x + i * kThreads < count ? scratch().list[threadIdx.x + i * kThreads] : 0;
    if (keys[i] >= floor) count_in_bin(bins.of(value_of(keys[i])));
  }
  if (threadIdx.x == 0) scratch().num_picked = 0;  // it counts the keys that stay, since the other may yet be read
  __syncthreads();
  const Crossing crossing = Crossing::at(k);
  if (crossing.found()) floor = max(floor, bins.floor_through(crossing.bin));
#pragma unroll
  for (const Key key : keys)
    if (key >= floor) scratch().list[atomicAdd(&scratch().num_picked, 1)] = key;
  __syncthreads();
  return scratch().num_picked;
}

// How many strips a try reads, where the table holds upper bounds. After 128,000 tokens of text, the best 50 under the
// usual penalties come from the best 120 strips or so.
DEVICE u32 strips_to_try(u32 k, u32 times) { return min(times * (3 * k + 56), max(k, kListCapacity * 3 / 4)); }

// list_best() for such a table, or kTooMany where it is too loose. A try lists the best tokens of the row, but may be
// short of k. It starts from any state of the scratch.
DEVICE_CALL int list_best_within_bounds(u32 k, Key floor, u32 times = 1) {
  const Strips strips = Strips::of(kAdjusted);
#pragma unroll 1
  for (; times <= 5; times *= 5) {
    reset_scratch();
    const Key enough = floor_for_best(strips, strips_to_try(k, times), kThreads / 2), least = max(floor, enough);
    if (UNLIKELY(!enough)) {
      if (const int count = list_best_slowly(strips, strips_to_try(k, times), floor); count >= k) return count;
      continue;
    }
    const Picked picked = pick_reaching(strips, least, false);
    clear_bins();
    int count = list_from_many(strips, picked, least);
    if (UNLIKELY(count > kListCapacity)) break;
    count = shorten_list(count, bins_for_best(strips), k, least);
    if (LIKELY(count >= k) || least == floor) return count;
  }
  return kTooMany;
}

DEVICE_CALL int sort_best_of_any(Strips strips, u32 k, Key floor) {
  if (!has_upper_bounds() || strips.view != kAdjusted) return sort_list(list_best(strips, k, floor));
  const int count = list_best_within_bounds(k, floor);
  return sort_list(count == kTooMany ? list_best_of_crowd(strips, k, floor) : count);
}

// Whichever suits the row, sorted, from any state of the scratch.
DEVICE_CALL int sort_best(Strips strips, u32 k, Key floor) {
  reset_scratch();
  if (LIKELY(strips.is_raw() & (k <= kMostTried))) {
    const int count = try_list_best({kRaw, strips.top}, k, floor);
    if (LIKELY(count <= kShortList)) return sort_short_list(count);
    reset_scratch();
  }
  return sort_best_of_any(strips, k, floor);
}
