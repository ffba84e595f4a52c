// The draw, by the quickest route that a row's filters allow. All routes give the same token.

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

DEVICE int draw_from_long_list(u32 count) {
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
DEVICE int draw_from_nucleus(Key floor) {
  constexpr int kMaxRounds = 4;  // about 1 + ln(1 / p) are needed
  const bool is_slow =
      row().plan.sums_kept && parameters<TopP>().top_p < 0.25f && (__syncthreads(), row().whole_mass > to_mass(64));
#pragma unroll 1
  for (int round = 1; !is_slow; ++round) {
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
DEVICE_CALL int draw_from_unfiltered_list(int sorted) {
  const Softmax softmax{value_of(scratch().list[0]), row().inverse_temperature};
  const Key floor = first_floor(softmax.top);
  const int count = has<TopK>() ? min(sorted, top_k()) : sorted;
  trim_any_list(listed_from(floor, count), sorted, softmax, 0);
  return races_later() ? -1 : race_in_list(softmax, row().purpose);
}

DEVICE void keep_alone(Key best) {
  if (row().plan.needs_kept && threadIdx.x == 0) row().kept = {best, to_mass(1)};
}

// For a plain row whose k is past the short list.
DEVICE int draw_from_many() {
  const Strips strips = Strips::of(kPlain);
  return draw_from_long_list(list_best(strips, top_k(), first_floor()));
}

// For any row that the other routes leave. It is a type of its own, so that all views share its code.
struct DrawFromAny {
  bool has_no_floor;

  DEVICE int operator()() const {
    if (!list_suffices()) return draw_from_wide_kept();
    const Strips strips = Strips::of(kAdjusted);
    const Key floor = first_floor();
    const int count = has_no_floor ? list_best_slowly(strips, top_k(), floor) : list_best(strips, top_k(), floor);
    return count > kShortList ? draw_from_long_list(count) : draw_from_short_list(count);
  }
};

// Warp 0 gets the token. With `needs_kept`, `row().kept` is set after the next barrier. The scratch must be clear.
// Only the usual routes are inlined. finish_by(route) ends the row with the token of any other, and does not return.
// A route captures nothing, since the compiler would spill that.
template <View kView, class FinishBy>
DEVICE int draw(FinishBy finish_by) {
  const u32 top = row().tops[kAdjusted], k = parameters<TopK>().top_k;
  if (uniform(row().plan.greedy || row().plan.has_noise_bounds)) {
    if (uniform(!row().plan.greedy & has<TopP>())) finish_by([] { return draw_from_nucleus<kView>(first_floor()); });
    if (uniform(row().plan.greedy)) {
      const int token = is_warp(0) ? best_token(top, kView) : -1;
      return keep_alone(make_key(top, token)), token;
    }
    if constexpr (kView == kAdjusted) {
      return race_above<kView>(first_floor(), row().purpose);
    } else {
      const int token = start_race<kView>(first_floor(), row().purpose);
      if (UNLIKELY(uniform(token == kNoDraw)))
        finish_by([] { return race_further<kView>(first_floor(), row().purpose); });
      return token;
    }
  }
  int count = kTooMany;
  if (LIKELY(list_suffices() & (k <= kMostTried))) {
    count = try_list_best({kView, top}, k, first_floor());
    if (LIKELY(count <= kShortList)) return draw_from_short_list(count);
    reset_scratch();
  }
  if (kView == kPlain && list_suffices() && k > kShortList) finish_by([] { return draw_from_many(); });
  finish_by(DrawFromAny{count == kNoFloor});
  return -1;
}
