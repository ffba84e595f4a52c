// The filters after top-p. Each goes by the probabilities within the kept set, and may give the set a ceiling.
//
// Idea: a ceiling is one more ban. The tables then hold upper bounds, which all that follows can work from.

// The kept tokens, the nearest to a logit first: see BestFirst.
struct NearestFirst {
  float top_logit, centre;  // the centre is counted from the top, which keeps its precision
  float resolution;         // all that lie so near to it tie
  Key floor;

  DEVICE float top(Strips) const { return 0; }
  DEVICE float rank(float value) const { return -fmaxf(fabsf(value - top_logit - centre), resolution); }
  template <class T>
  DEVICE Floats ranks(Vector<T> values) const {
    Floats all;
    FOR_UNROLLED (i, kVector) all.set(i, rank(values[i]));
    return all;
  }
  DEVICE bool is_upper(float value) const { return value - top_logit > centre; }
  DEVICE float value_at(float rank, bool is_upper) const { return top_logit + centre + (is_upper ? -rank : rank); }
  DEVICE Key floor_for(float low) const {
    return max(floor, floor_at(ordered(__fadd_rd(top_logit, (centre + low) * 1.001f))));
  }
};

// The best and the last of some tokens, or twice 0.
struct Extent {
  Key best, last;
};

// Of those whose rank is `low` or more. They are among the list's first `listed` keys, unless that is past its
// capacity.
DEVICE_CALL Extent extent_of(NearestFirst order, float low, int listed) {
  const Strips strips = Strips::of(kAdjusted);
  const Key floor = order.floor_for(low);
  Key best = 0, last_inverted = 0;
  const auto widen = [&](Key first, Key last) { best = max(best, first), last_inverted = max(last_inverted, ~last); };
  if (listed <= kListCapacity) {
    FOR_BLOCK (index, listed)
      if (const Key key = scratch().list[index]; key >= floor && order.rank(value_of(key)) >= low) widen(key, key);
  } else {
    for_reaching(strips, floor, [&](const auto& vector, u32 first) {
      const u32 bits = low > -FLT_MAX ? order.ranks(vector).at_least(low) : vector.finite();
      const auto values = vector.without(~bits), negated = vector.negated().without(~bits);
      if (const float greatest = values.greatest(); bits && make_key(greatest, first) > best)
        widen(make_key(greatest, first + __ffs(values.at_least(greatest)) - 1), ~0ull);
      if (const float most = negated.greatest(); bits && ~make_key(-most, first + kVector - 1) > last_inverted)
        widen(0, make_key(-most, first + 31 - __clz(negated.at_least(most))));
    });
  }
  best = block_reduce<Max>(best);
  return {best, best ? ~block_reduce<Max>(last_inverted) : 0};
}

// What a feature's refine() gets. The whole block calls each method.
struct KeptSet {
  DEVICE float entropy() const { return entropy_of(kept_mass(), moment()); }

  // The best token's ties always stay.
  DEVICE void keep_from(float logprob) const { narrow(floor_for(fminf(below_top(logprob), 0)), 0); }

  DEVICE void drop_all_but_last_from(float logprob) const {
    const float distance = below_top(logprob);
    const int listed = row().kept.count ? row().kept.count : INT_MAX;
    const Extent likely =
        distance <= 0 ? extent_of({row().softmax().top, 0, 0, floor_for(distance)}, -FLT_MAX, listed) : Extent{};
    if (likely.last == likely.best) return;
    const bool is_only = floor_for(distance) == row().kept.floor;  // every kept token was likely
    narrow(row().kept.floor, likely.last);
    if (is_only) update_shared([&] { scratch().list[0] = likely.last, row().kept.count = row().kept.sorted = 1; });
  }

  // Keeps the fewest tokens whose surprise is nearest to the entropy and whose mass reaches a share, and their ties.
  // That surprise is the mean logit's. Surprises tie where they would as doubles, in which the reference has them.
  DEVICE void keep_typical(float share) const {
    const float temperature = row().filter_temperature, mean_bits = from_mass(moment()) / from_mass(kept_mass());
    const NearestFirst order{row().softmax().top, -kLn2 * mean_bits * temperature, 0x1p-52f * temperature,
                             row().kept.floor};
    const Target target{share_of(kept_mass(), fmaxf(share, 0)), kept_mass()};
    const Strips strips = Strips::of(kAdjusted);
    float cutoff;
    int listed = row().kept.count;
#pragma unroll 1
    for (float radius = listed ? 64 : 4;; radius *= 2) {  // beyond 64 no token has any mass
      const float low = -radius * row().filter_temperature;
      if (!row().kept.count)
        listed = target.total > to_mass(kListCapacity) ? kTooMany : list_afresh(strips, order.floor_for(low));
      const Cutoff cut =
          listed > kListCapacity ? find_cutoff(strips, order, low, target) : cut_listed(order, listed, target);
      cutoff = fmaxf(value_of(cut.floor), low);
      if ((cut.mass >= target.amount && cutoff > low) || radius == 64) break;
    }
    const Extent band = extent_of(order, cutoff, listed);
    if (row().kept.count) sort_list(listed);
    narrow(band.last, band.best);
  }

  DEVICE void temper(float temperature) const {
    update_shared([&] { row().inverse_temperature = __fdividef(1, temperature), row().kept.mass = 0; });
  }

 private:
  static DEVICE Cutoff cut_listed(NearestFirst order, int listed, Target target) {
    FOR_BLOCK (index, listed) {
      const Key key = scratch().list[index];
      scratch().list[index] = make_key(order.rank(value_of(key)), id_of(key));
    }
    __syncthreads();
    return cut_by_rank(Strips::of(kAdjusted), order, listed, target);
  }

  static DEVICE Mass moment() {
    const bool is_whole = row().kept.floor == kAnyFinite && !row().ceiling && row().plan.sums_kept_moment;
    return is_whole ? row().whole_moment : kept_moment();
  }

  // The logit that has this logprob, less the best.
  static DEVICE float below_top(float logprob) {
    return (logprob + logf(from_mass(kept_mass()))) * row().filter_temperature;
  }
  static DEVICE Key floor_for(float distance) {
    return max(row().kept.floor, floor_at(ordered(__fadd_ru(row().softmax().top, distance))));
  }

  // A set that is in the list stays there, and loses the keys ahead of its ceiling from the front.
  static DEVICE void narrow(Key floor, Key ceiling) {
    if (floor == row().kept.floor && !ceiling) return;
    const int listed = row().kept.count, ahead = listed && ceiling ? listed_from(ceiling + 1, listed) : 0;
    const int count = listed ? listed_from(floor, listed) - ahead : 0;
#pragma unroll 1
    for (int index = threadIdx.x; ahead && index - int(threadIdx.x) < count; index += kThreads) {
      const Key key = scratch().list[min(index + ahead, listed - 1)];
      __syncthreads();  // all reads come before the first write
      scratch().list[index] = key;
    }
    update_shared([&] {
      row().kept = {floor, 0, count, count};
      if (ceiling) row().ceiling = ceiling, row().tops[kAdjusted] = ceiling >> 32, row().plan.has_ceiling = true;
    });
  }
};

// From what top-p left to the token.
DEVICE_CALL int draw_refined() {
  for_each_feature<Trait::kRefines>(row().header.flags, [](const auto& filter, Flags) { filter.refine(KeptSet{}); });
  if (!row().kept.count && row().ceiling &&
      row().kept.floor > kAnyFinite) {  // the bounds may be far above the few that are left
    const int count = list_afresh(Strips::of(kAdjusted), row().kept.floor);
    if (count <= kListCapacity) sort_list(count), update_shared([&] { row().kept.count = row().kept.sorted = count; });
  }
  if (reports_kept(row().score_flags)) kept_mass();
  return row().has_distribution ? -1 : race_in_kept(row().purpose);
}
