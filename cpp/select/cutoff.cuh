// The general selection, for kept sets too wide for the list.
//
// Idea:      a pass counts the tokens of a range into bins, from which it is guessed where the count or the mass
//            reaches its target. A second pass weighs all that lies ahead of those bins, which tests the guess, and
//            lists their tokens. The list then gives the cut. Where they are too many, the same is done within them.
// Invariant: the guesses set only the time.
// Cost:      two passes for nearly every row.

// An order of the tokens from `floor` on, by a rank that follows from the logit. No token below floor_for(low) has a
// rank of `low` or more. Where two logits share a rank, one is the upper.
struct BestFirst {
  Key floor;

  DEVICE float top(Strips strips) const { return unordered(strips.top); }
  DEVICE float rank(float value) const { return value; }
  template <class T>
  DEVICE Vector<T> ranks(Vector<T> values) const {
    return values;
  }
  DEVICE bool is_upper(float) const { return false; }
  DEVICE float value_at(float rank, bool) const { return rank; }
  DEVICE Key floor_for(float low) const { return max(floor, floor_at(ordered(low))); }
};

// How many tokens to keep, or how much mass out of about what total.
struct Target {
  Mass amount, total;

  DEVICE bool is_mass() const { return total; }
};

// The least rank that is kept, as a key that splits the ties of BestFirst, and the mass from there on.
struct Cutoff {
  Key floor;
  Mass mass;
};

struct Ranks {
  float low, high;
  bool is_crowded;  // its tokens may not fit the list
};

// The bins borrow the list, and those of the upper logits follow them. The first takes all that is ahead of the `span`
// that the others cover, and the last all that is behind it.
constexpr int kRankBins = kListCapacity, kSpanBins = kRankBins - 3;

DEVICE Softmax softmax_of(Strips strips) { return {unordered(strips.top), row().inverse_temperature}; }

DEVICE void clear_tallies_in_list() {
  __syncthreads();  // the list may still be being read
  clear_tallies();
}

// The bins of `known` in which the running total may reach the target. A token is taken to weigh what the middle of its
// bin does, and the target's total corrects most of that error.
template <class Order>
DEVICE_CALL Ranks guess_ranks(Strips strips, Order order, Ranks known, float span, Target target) {
  constexpr float kStep = 1.f / (kRankBins - 1);
  clear_tallies_in_list();
  const Key floor = order.floor_for(known.low);
  const float scale = __fdividef(kSpanBins * kStep, span), width = span / kSpanBins;
  for_reaching(strips, floor, [&](const auto& values, u32) {
    FOR_UNROLLED (i, kVector) {  // adding 2^23 leaves the nearest integer in the low bits
      const float depth = __saturatef(fmaf(known.high - order.rank(values[i]), scale, kStep));
      const u32 bin = __float_as_uint(fmaf(depth, kRankBins - 1, 0x1p23f + kRankBins * order.is_upper(values[i])));
      atomicAdd(&scratch().tallies[bin % (2 * kRankBins)], 1);
    }
  });
  __syncthreads();
  constexpr int kEach = kRankBins / kThreads;
  const Softmax softmax = softmax_of(strips);
  Mass through[kEach], mine = 0, total;
  u32 counts[kEach] = {};
  FOR_UNROLLED (i, kEach) {
    const int bin = kEach * threadIdx.x + i;
    float weight = 0;
    FOR_UNROLLED (is_upper, 2) {
      const u32 count = bin && bin < kRankBins - 1 ? scratch().tallies[bin + is_upper * kRankBins] : 0;
      counts[i] += count,
          weight += count * fminf(softmax.weight(order.value_at(known.high - (bin - 1) * width, is_upper)), 1);
    }
    through[i] = mine += target.is_mass() ? to_mass(weight) : counts[i];
  }
  const Mass before = block_exclusive_sum(mine, total);
  Mass early = target.amount, late = early;
  if (target.is_mass()) {
    const float error = fminf(width * softmax.inverse_temperature, 0.5f) + 0x1p-20f;
    const float middle = target.amount * fminf(fmaxf(__fdividef(total, target.total), 1 - error), 1 + error);
    const float doubt = error * fminf(middle, fabsf(total - middle));
    early = max(__float2ull_rd(middle - doubt), 1ull), late = max(__float2ull_ru(middle + doubt), 1ull);
  }
  u64 packed = 0;  // the first bin, the last, and the count of their tokens
  FOR_UNROLLED (i, kEach) {
    const bool is_early = before + through[i] < early, is_late = before + (i ? through[i - 1] : 0) >= late;
    packed += u64{is_early | u32{before + through[i] < late} << 16} << 32 | (is_early | is_late ? 0 : counts[i]);
  }
  packed = block_reduce<Sum>(packed);
  const int first = min(int(packed >> 32 & 0xffff), kRankBins - 1), last = packed >> 48;
  const auto edge = [&](float bin) { return fminf(fmaxf(known.high - (bin - 1) * width, known.low), known.high); };
  return {last < kRankBins - 1 ? edge(last + 0.51f) : known.low, edge(first - 0.51f),
          last >= kRankBins - 1 || u32(packed) > kListCapacity};
}

// What lies ahead of a range, and within it. A crowded range is weighed and measured, and any other is listed.
struct Census {
  Mass mass_ahead, mass_within;
  u32 ahead, within;
  float greatest = -INFINITY, negated_least = -INFINITY;
};

template <class Order>
DEVICE_CALL Census take_census(Strips strips, Order order, Ranks ranks) {
  const Key floor = order.floor_for(ranks.low);
  const Softmax softmax = softmax_of(strips);
  Census own{};
  for_reaching(strips, floor, [&](const auto& values, u32 first) {
    const auto all = order.ranks(values);
    const u32 ahead = all.at_least(next_above(ranks.high)), within = all.at_least(ranks.low) & ~ahead;
    if constexpr (std::is_same_v<Order, BestFirst>) {
      own.mass_ahead += to_mass(weight_of(values.cut_at(next_above(ranks.high)), softmax));
    } else {
      own.mass_ahead += to_mass(weight_of(values.without(~ahead), softmax));
    }
    own.ahead += __popc(ahead), own.within += __popc(within);
    if (!ranks.is_crowded) return void(append_to_list(within, [&](u32 i) { return make_key(all.at(i), first + i); }));
    own.mass_within += to_mass(weight_of(values.without(~within), softmax));
    own.greatest = fmaxf(own.greatest, all.without(~within).greatest());
    own.negated_least = fmaxf(own.negated_least, all.negated().without(~within).greatest());
  });
  own.mass_ahead = block_reduce<Sum>(own.mass_ahead);
  const u64 counts = block_reduce<Sum>(u64{own.ahead} << 32 | own.within);
  own.ahead = counts >> 32, own.within = counts;
  if (ranks.is_crowded) {
    own.mass_within = block_reduce<Sum>(own.mass_within);
    own.greatest = unordered(block_reduce<Max>(ordered(own.greatest)));
    own.negated_least = unordered(block_reduce<Max>(ordered(own.negated_least)));
  }
  return own;
}

// The cut among the list's `count` keys, which hold ranks in place of logits. It leaves the tokens' own keys.
template <class Order>
DEVICE_CALL Cutoff cut_by_rank(Strips strips, Order order, int count, Target target) {
  sort_list(count);
  if (!std::is_same_v<Order, BestFirst>) {
    FOR_BLOCK (index, count) {
      const int id = id_of(scratch().list[index]);
      scratch().list[index] = make_key(value_at(strips.view, id), id);
    }
    __syncthreads();
  }
  cut_list<false>(scratch().cutoff, target.is_mass() ? count : min(target.amount, Mass(count)), count,
                  softmax_of(strips), [&](Mass) { return target.is_mass() ? target.amount : ~0ull; });
  __syncthreads();
  const Kept kept = scratch().cutoff;
  return {make_key(order.rank(value_of(kept.floor)), id_of(kept.floor)), kept.mass};
}

// The key of the `count`-th of the tokens that tie with `floor`, which has more than that many.
DEVICE_CALL Key split_ties(Strips strips, Key floor, u32 count) {
  constexpr int kEach = kMaxSharedEdits / kThreads;
  const u32 ids_a_bin = kStrip << max(25 - __clz(row().num_chunks - 1), 0);
  const float value = value_of(floor);
  clear_tallies_in_list();
  for_reaching(strips, floor, [&](const auto& vector, u32 first) {
    atomicAdd(&scratch().tallies[first >> __ffs(ids_a_bin) - 1],
              __popc(vector.finite() & ~vector.at_least(next_above(value))));
  });
  __syncthreads();
  u32 mine = 0, total, short_bins = 0, before = 0;
  FOR_UNROLLED (i, kEach) mine += scratch().tallies[kEach * threadIdx.x + i];
  u32 through = block_exclusive_sum(mine, total);
  FOR_UNROLLED (i, kEach)
    if ((through += scratch().tallies[kEach * threadIdx.x + i]) < count) ++short_bins, before = through;
  const u32 id = block_reduce<Sum>(short_bins) * ids_a_bin + threadIdx.x;
  const u32 is_tied = threadIdx.x < ids_a_bin && value_at(strips.view, id) == value;
  before = block_reduce<Max>(before) + block_exclusive_sum(is_tied, total);
  return make_key(value, block_reduce<Max>(is_tied && before + 1 == count ? id : 0));
}

// Keeps the fewest tokens that reach the target, or all whose rank is `low` or more. It overwrites the list.
template <class Order>
DEVICE_CALL Cutoff find_cutoff(Strips strips, Order order, float low, Target target) {
  constexpr bool kSplitsTies = std::is_same_v<Order, BestFirst>;
  constexpr int kMostGuesses = 8;  // after that the range is halved, which ends within 32 more rounds
  const bool is_mass = target.is_mass();
  Ranks known{low, order.top(strips)};  // the cut lies in here, with so much ahead of it and through it
  Mass before = 0, through = target.total;
#pragma unroll 1
  for (int round = 1;; ++round) {
    // Logits rarely spread over more than 64, and weights vanish 32 temperatures below the top.
    const float widest = fminf(round == 1 ? 64 : 0x1p120f, is_mass ? 32 / row().inverse_temperature : FLT_MAX);
    const Target rest{target.amount - before, is_mass ? max(through, target.amount) - before : 0};
    const u32 halfway = ordered(known.high) - (ordered(known.high) - ordered(known.low)) / 2;
    const Ranks ranks =
        round > kMostGuesses || known.low == known.high
            ? Ranks{fmaxf(unordered(halfway), known.low), known.high, true}
            : guess_ranks(strips, order, known, fmaxf(fminf(known.high - known.low, widest), 0x1p-100f), rest);
    const Census census = take_census(strips, order, ranks);
    const Mass ahead = is_mass ? census.mass_ahead : census.ahead;
    if (target.amount <= ahead && ranks.high < known.high) {
      known.low = next_above(ranks.high), through = ahead;
      continue;
    }
    before = min(ahead, target.amount - 1);  // sums in another order may differ a little
    const Mass wanted = target.amount - before;
    const bool is_listed = !ranks.is_crowded && census.within && census.within <= kListCapacity;
    const Cutoff cut =
        is_listed ? cut_by_rank(strips, order, census.within, {wanted, is_mass}) : Cutoff{0, census.mass_within};
    const Mass within = is_mass ? cut.mass : census.within, mass = census.mass_ahead + cut.mass;
    if (!ranks.is_crowded && census.within > kListCapacity) {  // the bins' edges were not exact
      round = kMostGuesses;
    } else if (within < wanted) {
      if (ranks.low <= known.low)
        return {kSplitsTies ? order.floor_for(ranks.low) : floor_at(ordered(ranks.low)), mass};
      known.high = -next_above(-ranks.low), before += within;
    } else if (is_listed) {
      return {cut.floor, mass};
    } else if (census.greatest != -census.negated_least) {
      known = {-census.negated_least, census.greatest}, through = before + within;
    } else if constexpr (kSplitsTies) {
      const Mass each = softmax_of(strips).mass(census.greatest);
      const u32 count = is_mass ? min((wanted - 1) / max(each, 1ull) + 1, Mass{census.within}) : wanted;
      const Key floor = order.floor_for(census.greatest);
      return {count < census.within ? split_ties(strips, floor, count) : floor, census.mass_ahead + count * each};
    } else {
      return {floor_at(ordered(census.greatest)), mass};
    }
  }
}

// The best `k` tokens from `floor` on.
DEVICE Cutoff best_by_count(Strips strips, Key floor, u32 k) {
  return find_cutoff(strips, BestFirst{floor}, value_of(floor), {k});
}
