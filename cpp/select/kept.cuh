// The kept set. Each filter raises a floor: first those that go by the best logit alone, then top-k, then top-p.

// What the filters before top-k leave.
DEVICE Key first_floor(float top = row().softmax().top) {
  Key floor = kAnyFinite;
  for_each_feature<Trait::kRaisesFloor>(row().header.flags,
                                        [&](const auto& filter, Flags) { floor = max(floor, filter.floor(top)); });
  return floor;
}

// What top-p takes a share of, but for top-k.
DEVICE Key base_floor(float top) {
  if (!has<TopPBase>()) return first_floor(top);
  return has<TopNSigma>() && !top_p_weighs_row() ? max(kAnyFinite, parameters<TopNSigma>().floor(top)) : kAnyFinite;
}

// Top-p over the first `count` of the sorted list, by the whole block or, for a short list, by one warp. `total` is
// the mass to renormalise by, or 0 for their own. `row().kept` has the result after the next barrier.
template <bool kOneWarp>
DEVICE void trim_list(u32 count, int sorted, Softmax softmax, Mass total) {
  constexpr int kEach = kListCapacity / kThreads;
  static_assert(kShortList == 32 * kEach);
  const u32 first = kEach * (kOneWarp ? lane() : threadIdx.x);
  float values[kEach];  // past the count they are stale; reading them anyway keeps the four free of branches
  FOR_UNROLLED (i, kEach) values[i] = value_of(scratch().list[first + i]);
  Mass through[kEach], mine = 0, ahead, listed;
  FOR_UNROLLED (i, kEach) through[i] = mine += softmax.mass(first + i < count ? values[i] : -INFINITY);
  if constexpr (kOneWarp) {
    ahead = warp_inclusive_sum(mine) - mine;
    listed = __shfl_sync(kAllLanes, ahead + mine, 31);
  } else {
    ahead = block_exclusive_sum(mine, listed);
  }
  const Mass target = has<TopP>() ? parameters<TopP>().target(total ? total : listed) : ~0ull;
  if (listed < target ? first != 0 : ahead >= target || ahead + mine < target) return;  // all threads but one
  if (listed >= target) {
#pragma unroll
    for (int i = kEach - 1; i >= 0; --i)
      if (ahead + through[i] >= target) count = first + i + 1, listed = ahead + through[i];
  }
  row().kept = {count ? scratch().list[count - 1] : ~0ull, listed, static_cast<int>(count), sorted};
}

DEVICE_CALL void trim_any_list(u32 count, int sorted, Softmax softmax, Mass total) {
  trim_list<false>(count, sorted, softmax, total);
  __syncthreads();
}

// How many of the list's first `count` keys reach a floor.
DEVICE int listed_from(Key floor, int count) {
  u32 reached = 0;
  FOR_BLOCK (index, count) reached += scratch().list[index] >= floor;
  return block_reduce<Sum>(reached);
}

DEVICE void set_kept(Key floor, Mass mass) {
  __syncthreads();  // a guess may still be being read
  if (threadIdx.x == 0) row().kept = {floor, mass};
  __syncthreads();
}

// The sum of term(value, id) over a set: by default the kept tokens.
template <class Term>
DEVICE Mass sum_kept(Term term, Key floor = row().kept.floor, int listed = row().kept.count) {
  const Strips strips = Strips::of(kAdjusted);
  if (!listed) return sum_picked<Mass>(strips, pick_afresh(strips, floor), floor, term);
  Mass sum = 0;
  FOR_BLOCK (index, listed) sum += term(value_of(scratch().list[index]), id_of(scratch().list[index]));
  return block_reduce<Sum>(sum);
}

// A set's mass, or its moment: the sum of each weight times minus its log2.
DEVICE_CALL Mass weigh(Key floor, int listed = 0, bool as_moment = false) {
  const Softmax softmax = row().softmax();
  return sum_kept(
      [&](float value, int) { return to_mass(as_moment ? -moment_of(softmax.bits(value)) : softmax.weight(value)); },
      floor, listed);
}

// The mass of the tokens that reach `floor`. A barrier must follow sum_chunks().
DEVICE Mass mass_from(Key floor) {
  return floor == kAnyFinite && row().plan.sums_kept ? row().whole_mass : weigh(floor);
}

// Sets `row().kept` to what top-p keeps of the tokens from `floor` on, as a share of the mass from `base` on. The set's
// own mass is only for `needs_kept`.
DEVICE_CALL void find_nucleus(Key floor, Key base) {
  if (!has<TopP>()) return set_kept(floor, row().plan.needs_kept ? mass_from(floor) : 0);
  const Mass total = mass_from(base);

#pragma unroll 1
  for (int guess = 80; guess <= 1280; guess *= 16) {  // most rows' nucleus is short; each guess suits one of the sorts
    const int count = sort_best(Strips::of(kAdjusted), guess, floor);
    trim_any_list(count, count, row().softmax(), total);
    if (row().kept.mass >= parameters<TopP>().target(total) || count < guess) return;
  }
  floor = find_cutoff(Strips::of(kAdjusted), floor, parameters<TopP>().target(total), true);
  set_kept(floor, row().plan.needs_kept ? weigh(floor) : 0);
}

// The same for any filters, but slow for a top-k that fits the list.
DEVICE void find_wide_kept() {
  Key floor = first_floor(), base = base_floor(row().softmax().top);
  if (has<TopK>()) {
    const Key last = find_cutoff(Strips::of(kAdjusted), base, top_k(), false);
    floor = max(floor, last), base = top_p_weighs_row() ? kAnyFinite : last;
  }
  find_nucleus(floor, base);
}

// A mass of 0 in `row().kept` is one that has not been needed yet.
DEVICE Mass kept_mass() {
  if (row().kept.mass) return row().kept.mass;
  const Mass mass = weigh(row().kept.floor, row().kept.count);
  if (threadIdx.x == 0) row().kept.mass = mass;
  __syncthreads();
  return mass;
}

DEVICE Mass kept_moment() { return weigh(row().kept.floor, row().kept.count, true); }

DEVICE float entropy_of(Mass mass, Mass moment) {
  return logf(from_mass(mass)) + kLn2 * from_mass(moment) / from_mass(mass);
}
