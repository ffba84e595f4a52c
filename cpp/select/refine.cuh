// The filters after top-p. Each goes by the probabilities within the kept set, and may give the set a ceiling.
//
// Idea: a ceiling is one more ban. The tables then hold upper bounds, which all that follows can work from.

// The kept tokens, the nearest to a logit first. Ties share a rank.
struct NearestFirst {
  float top_logit, centre;  // the centre is counted from the top, which keeps its precision
  float resolution;         // all that lie so near to it tie
  Key floor;

  DEVICE Key top(Strips) const { return make_key(0.f, 0); }
  DEVICE Key rank(Key token) const {
    return token >= floor ? make_key(-fmaxf(fabsf(value_of(token) - top_logit - centre), resolution), 0) : 0;
  }
  DEVICE Key floor_for(Key low) const {
    return max(floor, floor_at(ordered(__fadd_rd(top_logit, (centre + value_of(low)) * 1.001f))));
  }
};

// The best and the last of some tokens, or twice 0.
struct Extent {
  Key best, last;
};

// Of those whose rank is `low` or more. They are among the list's first `listed` keys, unless that is past its
// capacity.
DEVICE_CALL Extent extent_of(NearestFirst order, Key low, int listed) {
  const Strips strips = Strips::of(kAdjusted);
  Key best = 0, last_inverted = 0;
  const auto widen = [&](Key token) {
    if (order.rank(token) >= low) best = max(best, token), last_inverted = max(last_inverted, ~token);
  };
  if (listed <= kListCapacity) {
    FOR_BLOCK (index, listed) widen(scratch().list[index]);
  } else {
    for_vectors(strips, pick_afresh(strips, order.floor_for(low)), [&](const Floats& values, u32 first) {
      FOR_UNROLLED (i, kVector) widen(make_key(values[i], first + i));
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
        distance <= 0 ? extent_of({row().softmax().top, 0, 0, floor_for(distance)}, kAnyFinite, listed) : Extent{};
    if (likely.last != likely.best) narrow(row().kept.floor, likely.last);
  }

  // Keeps the fewest tokens whose surprise is nearest to the entropy and whose mass reaches a share, and their ties.
  // That surprise is the mean logit's. Surprises tie where they would as doubles, in which the reference has them.
  DEVICE void keep_typical(float share) const {
    const float temperature = row().filter_temperature, mean_bits = from_mass(moment()) / from_mass(kept_mass());
    const NearestFirst order{row().softmax().top, -kLn2 * mean_bits * temperature, 0x1p-52f * temperature,
                             row().kept.floor};
    const Mass target = share_of(kept_mass(), fmaxf(share, 0));
    Key low = 0, cutoff = 0;
    int listed = 0;
#pragma unroll 1
    for (float radius = 4; cutoff == low && radius <= 64; radius *= 2) {  // further out no token has any mass
      low = floor_at(ordered(-radius * row().filter_temperature));
      listed = row().kept.count ? row().kept.count : list_afresh(Strips::of(kAdjusted), order.floor_for(low));
      cutoff = find_cutoff(Strips::of(kAdjusted), low, target, true, order, listed);
    }
    const Extent band = extent_of(order, cutoff, listed);
    narrow(band.last, band.best);
  }

  DEVICE void temper(float temperature) const {
    update_shared([&] { row().inverse_temperature = __fdividef(1, temperature), row().kept.mass = 0; });
  }

 private:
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
  if (reports_kept(row().score_flags)) kept_mass();
  return row().has_distribution ? -1 : race_in_kept(row().purpose);
}
