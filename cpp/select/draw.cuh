// The draw, by the quickest route that a row's filters allow. All routes give the same token.

constexpr int kNoDraw = -2;  // a draw that finds no token gives -1

// Verification has a race of its own, and the filters after top-p come before theirs.
DEVICE bool races_later() { return row().has_distribution || row().plan.refines; }

// One warp finds the kept set while four others score the list. Warp 0 gets the token.
DEVICE int draw_from_short_list(u32 sorted) {
  sort_short_list(sorted);
  const Softmax softmax{value_of(scratch().list[0]), row().inverse_temperature};
  const u32 count = min(sorted, parameters<TopK>().top_k), index = threadIdx.x - 32;
  if (is_warp(0)) trim_list<true>(count, sorted, softmax, row().top_p_total);
  if (index < count) scratch().scores[index] = score_of(scratch().list[index], softmax, row().noise(row().purpose));
  __syncthreads();
  if (!is_warp(0)) return -1;
  const u32 kept = row().kept.count;
  Key best = 0;
#pragma unroll
  for (u32 i = 0; i < kShortList; i += 32) best = max(best, lane() + i < kept ? scratch().scores[lane() + i] : 0);
  return id_of(Max::in_warp(best));
}

DEVICE_CALL int draw_from_long_list(u32 count) {
  const u32 sorted = sort_long_list(count);
  trim_list<false>(min(sorted, top_k()), sorted, row().softmax(), row().top_p_total);
  __syncthreads();
  return races_later() ? -1 : race_in_list(row().softmax(), row().purpose);
}

DEVICE_CALL int draw_from_wide_kept() {
  __syncthreads();  // for what sum_chunks() found
  find_wide_kept();
  return races_later() ? -1 : race_in_kept(row().purpose);
}

// Top-p needs no floor for a draw. A token that won among more tokens than are kept is the true winner if it is kept
// itself, and if it is not, every kept token is ahead of it.
template <View kView>
DEVICE_CALL int draw_from_nucleus(Key floor) {
  constexpr int kMaxRounds = 4;  // about 1 + ln(1 / p) are needed
#pragma unroll 1
  for (int round = 1;; ++round) {
    const int token = race_above<kView>(floor, row().purpose);
    if (token < 0) break;
    const Key key = make_key(Reader(kView)[token], token);
    const Membership membership = top_p_membership<kView>(key);
    if (membership == kKept) return token;
    if (membership == kTooClose || round == kMaxRounds) break;
    reset_scratch();
    floor = key + 1;
  }
  return draw_from_wide_kept();
}

// Whether the best k tokens alone settle the kept set, given `top_p_total`.
DEVICE bool list_suffices() {
  const bool weighs_past_floor =
      has<TopPBase>() && !top_p_weighs_row() && row().header.flags & kFlagsWith<Trait::kRaisesFloor>;
  return has<TopK>() & (parameters<TopK>().top_k <= kListCapacity) & !weighs_past_floor;
}

// The draw among the list's `sorted` tokens, which are the row's best, but have not met any filter.
DEVICE int draw_from_unfiltered_list(int sorted) {
  const Softmax softmax{value_of(scratch().list[0]), row().inverse_temperature};
  const Key floor = first_floor(softmax.top);
  const int count = has<TopK>() ? min(sorted, top_k()) : sorted;
  trim_any_list(listed_from(floor, count), sorted, softmax, 0);
  return races_later() ? -1 : race_in_list(softmax, row().purpose);
}

DEVICE void keep_alone(Key best) {
  if (row().plan.needs_kept && threadIdx.x == 0) row().kept = {best, to_mass(1)};
}

// Where the tables hold upper bounds, the row's true maximum has to be found first.
DEVICE_CALL int draw_within_bounds() {
  const bool from_list = list_suffices();
  const int count = list_best_within_bounds(Strips::of(kAdjusted), from_list ? top_k() : 1, kAnyFinite);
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

// For a row that is greedy or has bounds. kRaw is less code, for a row that nothing adjusts.
template <View kView>
DEVICE int draw_without_list(u32 top) {
  if (row().plan.greedy) {
    const int token = is_warp(0) ? best_token(top, kView) : -1;
    keep_alone(make_key(top, token));
    return token;
  }
  const Key floor = first_floor(unordered(top));
  if (uniform(has<TopP>())) return draw_from_nucleus<kView>(floor);
  return kView == kRaw ? race_in_strips<kRaw>(floor, row().purpose) : race_above<kView>(floor, row().purpose);
}

// Warp 0 gets the token. With `needs_kept`, `row().kept` is set after the next barrier. The scratch must be clear.
DEVICE int draw() {
  if (uniform(has_upper_bounds())) return draw_within_bounds();
  const u32 top = row().tops[kAdjusted];
  if (uniform(row().plan.greedy | row().plan.has_noise_bounds)) return draw_without_list<kAdjusted>(top);
  if (!list_suffices()) return draw_from_wide_kept();
  const int count = list_best({kAdjusted, top}, parameters<TopK>().top_k, first_floor(unordered(top)));
  return UNLIKELY(count > kShortList) ? draw_from_long_list(count) : draw_from_short_list(count);
}

// The same by the usual routes alone, for a row that nothing adjusts. It gives kNoDraw to leave the row to draw().
DEVICE int try_draw() {
  const u32 top = row().tops[kAdjusted], k = parameters<TopK>().top_k;
  if (uniform(row().plan.greedy | row().plan.has_noise_bounds)) return draw_without_list<kRaw>(top);
  if (UNLIKELY(!list_suffices() | (k > kMostTried))) return kNoDraw;
  const int count = try_list_best(top, k, first_floor(unordered(top)));
  if (LIKELY(count <= kShortList)) return draw_from_short_list(count);
  reset_scratch();
  return kNoDraw;
}
