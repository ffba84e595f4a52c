// The draw: the kept token with the greatest (logit - top) / T - log E wins.
//
// Idea:      a strip's maximum plus its lift bounds every score in it. So the most promising strips are scored
//            first, and then only those whose bound still beats the best score: a few dozen.
// Invariant: bounds only skip tokens that cannot win, so the order of the work cannot change the winner.

// Key 0, for no score yet, has a value of NaN: no comparison with it holds, and fmaxf() passes over it.

// A race may take an offset: offset(value, id) <= 0 is added to a token's score, and -inf takes it out.
struct NoOffset {
  DEVICE float operator()(float, int) const { return 0; }
};

// The key of a token's score, or 0 if it cannot win.
template <class ScoreOffset = NoOffset>
DEVICE Key score_of(Key token, Softmax softmax, const Noise& noise, ScoreOffset offset, uint2 strip_hash) {
  const float value = value_of(token);
  const float score = softmax.scaled(value) + offset(value, id_of(token)) + noise.gumbel(id_of(token), strip_hash);
  return score > -INFINITY ? make_key(score, id_of(token)) : 0;
}

template <class ScoreOffset = NoOffset>
DEVICE Key score_of(Key token, Softmax softmax, const Noise& noise, ScoreOffset offset = {}) {
  return score_of(token, softmax, noise, offset, noise.hash(static_cast<u32>(id_of(token)) / kStrip));
}

// Each race returns the winner's id, or -1 if there is none.
template <class ScoreOffset = NoOffset>
DEVICE_CALL int race_in_list(Softmax softmax, u32 purpose, ScoreOffset offset = {}) {
  Key best = 0;
  FOR_BLOCK (index, row().kept.count)
    best = max(best, score_of(scratch().list[index], softmax, row().noise(purpose), offset));
  return id_of(block_reduce<Max>(best));
}

// A thread's bounds on the scores of eight neighbouring strips. A strip below the floor has -inf.
struct Bounds {
  Vector<__half> above_chunk;
  float chunk;  // the scaled top of their chunk

  DEVICE u32 at_least(float score) const {
    // The margin covers the rounding of a token's score, which is not made in these two steps.
    return above_chunk.at_least(fmaxf(score - chunk - fabsf(chunk) * 0x1p-20f, -65504));
  }
  DEVICE float greatest() const { return chunk + __half2float(__hmax(above_chunk.top().x, above_chunk.top().y)); }
};

DEVICE u32 strips_below(Strips strips, Key floor, u32 first_strip) {
  const uint4 pairs = *reinterpret_cast<const uint4*>(strips.table() + first_strip);
  const Entries entries{{pairs.x, pairs.y, pairs.z, pairs.w}};
  if (!static_cast<u32>(floor)) return ~entries.at_least(floor >> 48);  // it splits no ties
  return ~entries.within(strips.reach(floor), [&](u32 i) { return first_strip + i; });
}

template <class Visit>
DEVICE void for_own_bounds(View view, Key floor, Visit visit) {
  const Strips strips = Strips::of(view);
  const Softmax softmax = row().softmax();
  const Tables tables = Tables::of_row(view);
  const u32 end = row().span.end_strip();
#pragma unroll 1
  for (u32 first = row().span.first_strip() + threadIdx.x * kVector; first < end; first += kThreads * kVector) {
    const uint4 regs = *reinterpret_cast<const uint4*>(tables.bounds(view != kPlain && row().plan.adjusted) + first);
    Bounds bounds{{{regs.x, regs.y, regs.z, regs.w}},
                  softmax.scaled(unordered(tables.summaries()[first / kStripsPerChunk].top))};
    if (UNLIKELY(floor > kAnyFinite))
      bounds.above_chunk = bounds.above_chunk.without(strips_below(strips, floor, first));
    if (bounds.chunk > -INFINITY) visit(bounds, first);
  }
}

// For a race whose noise the stream did not foresee, or after the list has taken the bounds' place.
DEVICE_CALL void make_bounds(u32 purpose) {
  const Noise noise = row().noise(purpose);
  const Tables tables = Tables::of_row();
  __syncthreads();  // the list may still be being read
#pragma unroll 1
  for (u32 strip = row().span.first_strip() + threadIdx.x; strip < row().span.end_strip(); strip += kThreads) {
    const u32 chunk_top = tables.summaries()[strip / kStripsPerChunk].top;
    tables.bounds(row().plan.adjusted)[strip] =
        strip_bound(noise, strip, min(tables.best(kAdjusted)[strip] << 16 | 0xffffu, chunk_top), chunk_top);
  }
}

// A logit that is no more than the one with this scaled value.
DEVICE float logit_for(float scaled, Softmax softmax) {
  return __fadd_rd(softmax.top, __fdividef(scaled, softmax.inverse_temperature));
}

// The greater of `best` and the scores of this warp's tokens in the few picked strips from `start` on. It may pass
// over a token whose bound is below `least`, or below a score that the race has seen.
//
// Each lane scores one token: the one with the strip's least E if it can, which in a flat row comes close to the
// strip's bound. That rules out most strips, and the warp takes the others one by one, a token a lane. Adjusted logits
// are dear to read, so there each lane goes on with those that it holds.
template <View kView, class ScoreOffset = NoOffset>
DEVICE Key race_in_few(Picked picked, u32 start, Key best, float least, Key floor, u32 purpose,
                       ScoreOffset offset = {}) {
  const u32 index = start + threadIdx.x / kLanesPerStrip;
  if (!__any_sync(kAllLanes, index < picked.count)) return best;
  const Reader reader(kRaw);
  const u32 strip = picked[min(index, picked.count - 1)], first = own_vector_in(strip);
  const uint2 strip_hash = row().noise(purpose).hash(strip);
  const auto needed_for = [&, lift = Noise::lift(strip_hash)](float score) {
    return fmaxf(logit_for(score - lift, row().softmax()), value_of(floor));
  };
  const float lowest = needed_for(fmaxf(least, value_of(best)));
  const Floats held =
      kView == kAdjusted && index < picked.count ? adjusted_values_inline(first, lowest) : Floats::banned();
  const auto at_least = [&](float logit) {
    return kView == kAdjusted ? held.at_least(logit) : reader.at_least(first, logit);
  };
  const auto score = [&](u32 id, uint2 hash) {
    const Key token = make_key(kView == kAdjusted ? held.at(id % kVector) : reader[id], id);
    if (token >= floor) best = max(best, score_of(token, row().softmax(), row().noise(purpose), offset, hash));
  };
  u32 left = index < picked.count ? at_least(lowest) : 0;
  const u32 luckiest = left & 1 << (strip_hash.y ^ first) % kStrip, tried = luckiest ? luckiest : left & -left;
  left ^= tried;
  if (tried) score(first + __ffs(tried) - 1, strip_hash);
#pragma unroll 1
  while (UNLIKELY(__any_sync(kAllLanes, left))) {
    u32 seen = Max::in_warp(static_cast<u32>(best >> 32));
    if (lane() == 0) seen = max(seen, atomicMax(&scratch().best_score, seen));
    seen = __shfl_sync(kAllLanes, seen, 0);
    if (left) left &= at_least(needed_for(unordered(seen)));
    if (kView == kAdjusted) {
      if (left) score(first + __ffs(left) - 1, strip_hash);
      left &= left - 1;
      continue;
    }
    const u32 open = __ballot_sync(kAllLanes, left);
    if (!open) break;
    const auto of_open = [&](u32 reg) { return __shfl_sync(kAllLanes, reg, __ffs(open) - 1); };
    const u32 next = of_open(strip);
    if (next == strip) left = 0;
    score(next * kStrip + lane(), {of_open(strip_hash.x), of_open(strip_hash.y)});
  }
  return best;
}

// A score that about 100 strips' bounds reach, or NaN: the second least of 32 groups' greatest, which the bins hold.
DEVICE float score_of_few_strips() {
  const u32 greatest = scratch().bins[lane()], least = __reduce_min_sync(kAllLanes, greatest);
  const u32 second = __reduce_min_sync(kAllLanes, greatest > least ? greatest : ~0u);
  return unordered(second == ~0u ? least : second);
}

// A round scores every token that could reach `least`, and the race is over if one does. If none does, this is what
// the next round tries. Each step down of 2 brings in about seven times the tokens.
DEVICE float lowered(float least, Key best) { return fmaxf(value_of(best), least - 2); }

constexpr float kLikelyEnough = -2;  // the best token alone scores more in all but 1 race of 1,600

// The rounds that follow start_race(), which has left its picks and bins in the scratch.
template <View kView, class ScoreOffset = NoOffset>
DEVICE_CALL int race_further(Key floor, u32 purpose, ScoreOffset offset = {}) {
  constexpr int kMostSteps = 6;
  const bool is_flat = scratch().num_picked > kFewStrips;  // then the best score will be higher
  const bool is_picked = !is_flat && !std::is_same_v<ScoreOffset, NoOffset>;
  float least = is_flat     ? fmaxf(kLikelyEnough, score_of_few_strips())
                : is_picked ? kLikelyEnough
                            : lowered(kLikelyEnough, 0);
#pragma unroll 1
  for (int round = 1;; ++round) {
    if (round > 1 || !is_picked) {
      update_shared([&] { scratch().num_picked = 0; });
      for_own_bounds(kView, floor, [&](const Bounds& bounds, u32 first) {
        pick(bounds.at_least(least), [&](u32 i) { return first + i; });
      });
    }
    const Picked picked = Picked::so_far();
    prefetch_many(picked, kView);
    Key best = 0;
#pragma unroll 1
    for (u32 start = 0; start < picked.count; start += kFewStrips)
      best = race_in_few<kView>(picked, start, best, least, floor, purpose, offset);
    best = block_reduce<Max>(best);
    if (value_of(best) >= least || least == -INFINITY) return id_of(best);
    least = lowered(round < kMostSteps ? least : -INFINITY, best);
  }
}

constexpr int kNoDraw = -2;  // a draw that finds no token gives -1

// The first round, which settles most races, or else gives kNoDraw. It needs the bounds for this noise, and a clear
// scratch. A race with an offset leaves all of the scoring to race_further(), which saves its code.
template <View kView, class ScoreOffset = NoOffset>
DEVICE int start_race(Key floor, u32 purpose, ScoreOffset offset = {}) {
  for_own_bounds(kView, floor, [&](const Bounds& bounds, u32 first) {
    const u32 bits = bounds.at_least(kLikelyEnough);
    if (bits) atomicMax(&scratch().bins[lane()], ordered(bounds.greatest()));
    pick(bits, [&](u32 i) { return first + i; }, kFewStrips);
  });
  __syncthreads();
  const u32 count = scratch().num_picked;
  if (!std::is_same_v<ScoreOffset, NoOffset> || UNLIKELY(count > kFewStrips)) return kNoDraw;
  const Key best = block_reduce<Max>(race_in_few<kView>({count}, 0, 0, kLikelyEnough, floor, purpose, offset));
  return LIKELY(value_of(best) >= kLikelyEnough) ? id_of(best) : kNoDraw;
}

template <View kView, class ScoreOffset = NoOffset>
DEVICE_CALL int race_above(Key floor, u32 purpose, ScoreOffset offset = {}) {
  const int token = start_race<kView>(floor, purpose, offset);
  return LIKELY(token != kNoDraw) ? token : race_further<kView>(floor, purpose, offset);
}

// The same from any state of the scratch, over `row().kept`.
template <class ScoreOffset = NoOffset>
DEVICE_CALL int race_in_wide_kept(u32 purpose, ScoreOffset offset = {}) {
  make_bounds(purpose);
  reset_scratch();
  if (std::is_same_v<ScoreOffset, NoOffset> && is_plain()) return race_above<kPlain>(row().kept.floor, purpose);
  return race_above<kAdjusted>(row().kept.floor, purpose, offset);
}

template <class ScoreOffset = NoOffset>
DEVICE int race_in_kept(u32 purpose, ScoreOffset offset = {}) {
  return row().kept.count ? race_in_list(row().softmax(), purpose, offset) : race_in_wide_kept(purpose, offset);
}
