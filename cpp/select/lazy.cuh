// The draw under lazy penalties, where the tables are those of the raw row. It gives kNoDraw if they are too loose.
//
// Idea: list the head of the raw row, and let a thread look up each of its tokens. The penalties only lower logits, so
//       nothing outside the head can have come ahead of what is still above the head's floor.

// Lists the picked strips' raw tokens from least_for(strip) on, and returns their count, even past the capacity.
template <class LeastFor>
DEVICE int list_head(Picked picked, LeastFor least_for) {
  const CountLookup lookup;
  prefetch_many(picked, kRaw);
#pragma unroll 1
  for (u32 index = threadIdx.x / kLanesPerStrip; index < picked.count; index += kFewStrips) {
    const u32 first = own_vector_in(picked[index]);
    const float least = least_for(first / kStrip);
    lookup.prefetch_from(first);
    const Floats values = unedited_values(first, kRaw);
    const u32 bits = values.at_least(least);
    if (!append_to_list(bits, [&](u32 i) { return make_key(values.at(i), first + i); })) picked.count = 0;
  }
  __syncthreads();
  return scratch().num_listed;
}

// Applies the penalties to this thread's keys in the list, and calls visit(raw key, penalised key).
template <class Visit>
DEVICE void penalize_list(int count, Visit visit) {
  const CountLookup lookup;
  FOR_BLOCK (index, count) {
    const Key raw = scratch().list[index];
    visit(raw, scratch().list[index] = make_key(lookup(value_of(raw), id_of(raw)), id_of(raw)));
  }
}

// The listed tokens, once they are penalised. Top-p goes by those whose raw logit is `floor` or more, which weigh
// `mass`, and by a bound on the weight of all others.
struct Head {
  int count;
  float floor, top, mass, rest;

  DEVICE Softmax softmax() const { return {top, row().inverse_temperature}; }

  DEVICE float weight_from(Key least) const {
    float sum = 0;
    FOR_BLOCK (index, count)
      if (const Key key = scratch().list[index]; key >= least && scratch().raws[index] >= floor)
        sum += softmax().weight(value_of(key));
    return block_reduce<Sum>(sum);
  }

  DEVICE Membership membership(Key key) const {
    const float p = parameters<TopP>().top_p, excess = weight_from(key + 1) - p * mass,
                doubt = (mass + rest) * 0x1p-17f;
    return excess + (value_of(key) < floor ? rest - p * rest : 0) < -doubt ? kKept
           : excess - p * rest > doubt                                     ? kDropped
                                                                           : kTooClose;
  }
};

// The rest is the raw row's weight less the head's. Rounding would swamp that difference in a chunk whose best token
// has been brought far down, so such a chunk is read again.
DEVICE_CALL Head weigh_head(int count, float floor) {
  u32 own_top = 0, index = threadIdx.x;
  penalize_list(count, [&](Key raw, Key penalized) {
    own_top = max(own_top, u32(penalized >> 32)), scratch().raws[index] = value_of(raw), index += kThreads;
  });
  Head head{count, floor, unordered(block_reduce<Max>(own_top))};
  const ChunkSummary* summaries = Tables::of_row(kPlain).summaries();
  const auto is_heavy = [&](u32 chunk) {
    return unordered(summaries[chunk].top) >= head.top + 3.5f * row().filter_temperature;
  };
  float rest = 0;
#pragma unroll 1
  for (u32 start = row().span.first_chunk() + warp(), end = row().span.end_chunk(); start < end; start += 32 * kWarps) {
    const u32 own = start + lane() * kWarps;
    if (own < end && !is_heavy(own)) rest += weight_of(summaries[own], head.softmax()) * (1 + 0x1p-18f);
#pragma unroll 1
    for (u32 lanes = __ballot_sync(kAllLanes, own < end && is_heavy(own)); lanes; lanes &= lanes - 1) {
      const u32 first = (start + (__ffs(lanes) - 1) * kWarps) * kChunk + lane() * kStrip;
#pragma unroll 1
      for (u32 at = first; at < first + kStrip; at += kVector) {
        rest += weight_of(unedited_values(at, kRaw).cut_at<false>(floor), head.softmax());
      }
    }
  }
  FOR_BLOCK (index, count)
    if (const float raw = scratch().raws[index]; raw >= floor && !is_heavy(id_of(scratch().list[index]) / kChunk))
      rest -= head.softmax().weight(raw);
  head.rest = fmaxf(block_reduce<Sum>(rest), 0), head.mass = head.weight_from(0);
  return head;
}

// A head that nearly fills the list, or else one with a count past its capacity. In a model's row, each step down
// of 1.7 brings in about e times the tokens.
DEVICE_CALL Head widen_head(Head head) {
  float step = 1.7f * fast_log(kListCapacity * 0.75f / head.count);
#pragma unroll 1
  for (int tries = 0; tries < 2 && step > 0; ++tries, step *= 0.6f) {
    const int count = list_afresh(Strips::of(kRaw), floor_at(ordered(fmaxf(head.floor - step, -FLT_MAX))));
    if (count <= kListCapacity) return weigh_head(count, fmaxf(head.floor - step, -FLT_MAX));
  }
  return {kTooMany};
}

// A score that the bounds of about so many strips reach. It needs clear bins.
DEVICE float score_of_best_strips(int count) {
  constexpr float kGreatestLift = 26;
  const ValueBins bins{kGreatestLift, __fdividef(kBins, kGreatestLift + 32 * row().inverse_temperature)};
  float greatest = -INFINITY;
  for_own_bounds(kPlain, kAnyFinite, [&](const Bounds& bounds, u32) { greatest = fmaxf(greatest, bounds.greatest()); });
  count_in_bin(bins.of(greatest));
  __syncthreads();
  return value_of(bins.floor_through(min(Crossing::at(min(2 * row().num_chunks, count)).bin, kBins - 1)));
}

// At least the strip's lift, from its bound, which is quicker than its hash.
DEVICE float lift_of(u32 strip) {
  const Tables tables = Tables::of_row(kPlain);
  const u32 entry = tables.best(kAdjusted)[strip],
            best = row().dtype == kBfloat16 ? Strips::on_grid(entry) : entry << 16;
  const Softmax softmax = below(tables.summaries()[strip / kStripsPerChunk].top, row().inverse_temperature);
  return __half2float(__ushort_as_half(tables.bounds(false)[strip])) -
         softmax.scaled(unordered(max(best, kOrderedLowest)));
}

// The race, with no filter but min-p or else top-p. The list has the tokens whose noise could lift them to a score of
// `least`, and so all that lie within kLeastLift of that.
template <bool kTopP>
DEVICE int race_lazily() {
  constexpr float kLeastLift = 3.4f;  // see Noise::lift()
  const Strips strips = Strips::of(kPlain);
  const Softmax raw = row().softmax();
  const Key head_floor = kTopP ? floor_for_best(strips, min(2 * row().num_chunks, 220), kThreads / 2) : ~0ull;
  if (!head_floor) return kNoDraw;
  float least = kTopP ? raw.scaled(value_of(head_floor)) + kLeastLift + 1.5f : score_of_best_strips(80);
  Key floor = kAnyFinite;
#pragma unroll 1
  for (int round = 0; round < 3; ++round) {
    if (round) reset_scratch();
    for_own_bounds(kPlain, kAnyFinite, [&](const Bounds& bounds, u32 first) {
      pick(bounds.at_least(least) | (kTopP ? ~strips_below(strips, head_floor, first) & 0xff : 0),
           [&](u32 i) { return first + i; });
    });
    const int count = list_head(Picked::so_far(), [&](u32 strip) {
      const float lucky = fmaxf(logit_for(least - lift_of(strip), raw), -FLT_MAX);
      return kTopP ? fminf(lucky, value_of(head_floor)) : lucky;
    });
    if (UNLIKELY(count > kListCapacity)) break;
    Head head{count, INFINITY};
    if constexpr (kTopP) {
      head = weigh_head(count, value_of(head_floor));
      if (head.rest > head.mass) break;  // most draws would stay open
    } else {
      u32 own_top = 0;
      penalize_list(count, [&](Key, Key penalized) { own_top = max(own_top, u32(penalized >> 32)); });
      head.top = unordered(block_reduce<Max>(own_top)), floor = first_floor(head.top);
    }
    const float top = raw.scaled(head.top), margin = fabsf(top) * 0x1p-18f;
#pragma unroll 1
    for (bool is_wide = false;;) {  // as in draw_from_nucleus(), a winner that top-p drops becomes the floor
      Key own = 0, winner = 0;
      FOR_BLOCK (index, head.count) {
        const Key key = scratch().list[index],
                  score = key >= floor ? score_of(key, head.softmax(), row().noise(row().purpose)) : 0;
        if (score > own) own = score, winner = key;
      }
      const Key best = block_reduce<Max>(own);
      const float unbeaten = fmaxf(top + value_of(best), raw.scaled(value_of(floor)) + kLeastLift);
      const float enough = fminf(unbeaten, top + kLeastLift) - margin;
      if (!best || !(value_of(floor) >= head.floor || (enough >= least && !is_wide))) {
        least = enough - margin;
        break;
      }
      if (!kTopP) return id_of(best);
      winner = block_reduce<Max>(own == best ? winner : 0);
      Membership membership = head.membership(winner);
      if (membership == kTooClose && !is_wide && (head = widen_head(head)).count <= kListCapacity)
        membership = head.membership(winner), is_wide = true;
      if (membership != kDropped) return membership == kKept ? id_of(winner) : kNoDraw;
      floor = winner + 1;
    }
  }
  return kNoDraw;
}

DEVICE_CALL int race_lazily_within_top_p() { return race_lazily<true>(); }

// Lists the best k tokens and few more, or gives a count that is short of k.
DEVICE int list_best_lazily(u32 k) {
  const Strips strips = Strips::of(kPlain);
  const Key floor = floor_for_best(strips, strips_to_try(k, 1), kThreads / 2);
  if (UNLIKELY(!floor)) return 0;
  const Picked picked = pick_reaching(strips, floor, false);
  clear_bins();
  const int count = list_head(picked, [&](u32) { return value_of(floor); });
  if (UNLIKELY(count > kListCapacity)) return 0;
  penalize_list(count, [](Key, Key) {});
  return shorten_list(count, bins_for_best(strips), k, floor);
}

// For top-k and greedy rows, and any that the race has left. The scratch must be clear for a row that `is_raw`.
DEVICE int draw_within_bounds(bool is_raw) {
  const bool from_list = list_suffices();
  const int k = from_list ? top_k() : 1;
  int count = is_raw ? list_best_lazily(k) : 0;
  if (UNLIKELY(count < k)) count = list_best_within_bounds(k, kAnyFinite, count ? 5 : 1);
  if (UNLIKELY(count == kTooMany)) return kNoDraw;
  if (LIKELY(from_list & (count > 0) & (count <= kShortList) &
             !(row().header.flags & kFlagsWith<Trait::kRaisesFloor>))) {
    const int token = draw_from_short_list(count);
    if (threadIdx.x == 0) row().tops[kAdjusted] = scratch().list[0] >> 32;
    return token;
  }
  const int sorted = sort_list(count);
  const Key best = sorted ? scratch().list[0] : 0;
  if (threadIdx.x == 0) row().tops[kAdjusted] = best >> 32;
  if (!sorted || row().plan.greedy) return keep_alone(best), id_of(best);
  return from_list ? draw_from_unfiltered_list(sorted) : draw_from_wide_kept();
}
