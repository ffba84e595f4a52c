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

// Top-p over the first `count` of the sorted list. `total` is the mass to renormalise by, or 0 for their own.
template <bool kOneWarp>
DEVICE void trim_list(u32 count, int sorted, Softmax softmax, Mass total) {
  cut_list<kOneWarp>(row().kept, count, sorted, softmax, [&](Mass listed) {
    return has<TopP>() ? parameters<TopP>().target(total ? total : listed) : ~0ull;
  });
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

// The mass of term(value, id) over a set: the list's first keys, or else the tokens from a floor on. Outside the set
// the term gets -inf, for which it must be 0.
template <bool kIsRare = false, class Term>
DEVICE Mass sum_over(Key floor, int listed, Term term) {
  const Strips strips = Strips::of(kAdjusted);
  if (!listed) {
    return sum_picked<kIsRare>(strips, pick_for_pass(strips, floor), floor, [&](const auto& vector, u32 first) {
      return to_mass(vector.sum([&, id = first](float value) mutable { return term(value, id++); }));
    });
  }
  Mass sum = 0;
  FOR_BLOCK (index, listed) sum += to_mass(term(value_of(scratch().list[index]), id_of(scratch().list[index])));
  return block_reduce<Sum>(sum);
}

DEVICE_CALL Mass weigh(Key floor, int listed = 0) {
  const Softmax softmax = row().softmax();
  return sum_over(floor, listed, [&](float value, int) { return softmax.weight(value); });
}

// The kept set's sum of each weight times minus its log2.
DEVICE_CALL Mass kept_moment() {
  const Softmax softmax = row().softmax();
  return sum_over(row().kept.floor, row().kept.count,
                  [&](float value, int) { return -moment_of(softmax.bits(value)); });
}

// The population deviation of the finite adjusted logits.
DEVICE_CALL float find_deviation() {
#pragma unroll 1
  for (float scale = 1;;) {
    const float top = row().softmax().top * scale;
    double sum = 0, squares = 0;
    float few = 0, few_squares = 0;  // of four vectors, since a conversion to double is slow
    u32 count = 0, visits = 0;
    Picked all = Picked::all();
    for_vectors(Strips::of(kAdjusted), all, kAnyFinite, [&](const auto& vector, u32) {
      FOR_UNROLLED (i, kVector)
        if (const float below_top = fmaf(vector[i], scale, -top); vector[i] > -INFINITY)
          ++count, few += below_top, few_squares = fmaf(below_top, below_top, few_squares);
      if (++visits % 4 == 0) sum += few, squares += few_squares, few = few_squares = 0;
    });
    sum += few, squares += few_squares;
    count = block_reduce<Sum>(count), sum = block_reduce<Sum>(sum) / count;
    squares = block_reduce<Sum>(squares) / count;
    if ((squares < INFINITY && squares > 0x1p-80) || scale != 1) return sqrt(fmax(squares - sum * sum, 0.)) / scale;
    scale = squares < 1 ? 0x1p80f : 0x1p-70f;  // for squares that fp32 cannot hold
  }
}

// The mass of the tokens that reach `floor`. A barrier must follow sum_chunks().
DEVICE Mass mass_from(Key floor) {
  return floor == kAnyFinite && row().plan.sums_kept ? row().whole_mass : weigh(floor);
}

// Sets `row().kept` to what top-p keeps of the tokens from `floor` on, as a share of `total`.
//
// Most rows' nucleus is short. Where the best few are not enough, the mass behind them tells about how many are: it
// falls as a power of their count.
DEVICE_CALL void find_nucleus(Key floor, Mass total) {
  constexpr int kFirstGuess = 80, kMostGuessed = kListCapacity * 3 / 4;
  const Mass target = parameters<TopP>().target(total);
#pragma unroll 1
  for (float guess = kFirstGuess; fmaxf(guess, from_mass(target)) <= kMostGuessed;) {  // no token weighs more than 1
    const int count = sort_best(Strips::of(kAdjusted), guess, floor);
    trim_any_list(count, count, row().softmax(), total);
    if (row().kept.mass >= target || count < int(guess)) return;
    const float behind = from_mass(total - row().kept.mass), last = row().softmax().weight(value_of(row().kept.floor));
    guess = 1.5f * count * __powf(behind / from_mass(total - target + 1), behind / (count * last)) + 16;
    if (!(guess > count)) break;
  }
  const Cutoff cutoff = find_cutoff(Strips::of(kAdjusted), BestFirst{floor}, value_of(floor), {target, total});
  set_kept(cutoff.floor, cutoff.mass);
}

// The same for any filters, but slow for a top-k that fits the list. A barrier must follow sum_chunks().
DEVICE void find_wide_kept() {
  Key floor = first_floor();
  Cutoff base{base_floor(row().softmax().top)};
  if (has<TopK>()) {
    base = best_by_count(Strips::of(kAdjusted), base.floor, top_k());
    floor = max(floor, base.floor);
  }
  if (!has<TopP>())
    return set_kept(floor, floor == base.floor && base.mass ? base.mass : row().plan.needs_kept ? mass_from(floor) : 0);
  find_nucleus(floor, top_p_weighs_row() && has<TopK>() ? mass_from(kAnyFinite)
                      : base.mass                       ? base.mass
                                                        : mass_from(base.floor));
}

// A mass of 0 in `row().kept` is one that has not been needed yet.
DEVICE Mass kept_mass() {
  if (row().kept.mass) return row().kept.mass;
  const Mass mass = weigh(row().kept.floor, row().kept.count);
  if (threadIdx.x == 0) row().kept.mass = mass;
  __syncthreads();
  return mass;
}

DEVICE float entropy_of(Mass mass, Mass moment) {
  return logf(from_mass(mass)) + kLn2 * from_mass(moment) / from_mass(mass);
}
