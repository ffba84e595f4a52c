// Searching a row's tokens, by the whole block.

// The first position in a window of the latest tokens.
DEVICE int window_start(int window) { return max(row().position - window, 0); }

DEVICE void prefetch_tokens(int from, int end) {
#pragma unroll 1
  for (int at = min(end, row().header.length) - kBatch * kThreads - 32 * int(threadIdx.x); at >= from;
       at -= 32 * kThreads)
    prefetch(items(row().header.tokens) + at);
}

// The greatest key_at(position, token, greatest so far) over these positions, or 0.
template <class KeyAt>
DEVICE u32 greatest_in_history(int from, int end, KeyAt key_at) {
  u32 greatest = 0;
  prefetch_tokens(from, end);
#pragma unroll 1
  for (int at = end - 1 - threadIdx.x; at >= from; at -= kThreads)
    greatest = max(greatest, key_at(at, token_at(at), greatest));
  return block_reduce<Max>(greatest);
}

// The same from `from` on, at a cost that follows the new tokens alone. `memo` is a parameter, which holds a length and
// the result up to there. Whichever of a slot's blocks writes it, it writes the same, and at once.
template <class KeyAt>
DEVICE u32 greatest_by_memo(const u64& memo, int from, KeyAt key_at) {
  const int length = row().header.length;
  const u64 known = memo >> 32 <= length ? memo : 0;
  const i64 offset = reinterpret_cast<const char*>(&memo) - reinterpret_cast<const char*>(&row());
  u32 greatest = known;
#pragma unroll 1
  for (int begin = max(int(known >> 32), from), end = length;;
       begin = length, end = row().position) {  // then the drafts
    greatest = max(greatest, greatest_in_history(begin, end, key_at));
    if (threadIdx.x == 0 && end == length)
      __stcg(reinterpret_cast<u64*>(row().origin + offset / 4), u64(length) << 32 | greatest);
    if (end == row().position) return greatest;
  }
}

// A search for earlier copies of the tokens before position `end`. The repeat at a position is how many of the tokens
// before it equal those, back to `earliest` at most.
struct Repeats {
  int earliest, end, least, most;  // a repeat counts from `least` on, and none is followed past `most`
  int from = earliest, to = end;   // the positions to try
  int slope = 0;                   // raises `least` for each token between the position and `end`
  int next = -1;                   // if it is a token, only the positions that hold it are tried
};

// A row without drafts has a quicker way to its tokens.
template <bool kHasDrafts>
struct Search : Repeats {
  // Calls visit(token at the position, repeat), at least for each token's longest repeat.
  //
  // Most positions fail on the two tokens before them, which are loaded for many at once. But in looping text nearly
  // every position has a long repeat, and the same token. So a warp follows long ones together, and remembers the last:
  // a position that cannot beat it nearly always fails as far back as that one did, or on the same token of the text.
  template <class Visit>
  DEVICE void for_each(Visit visit) const {
    const int last = token_at(max(end - 1, 0)), second = token_at(max(end - 2, 0));
    int known_token = -1, known = 0, odd_one = 0;
    prefetch_tokens(from, to);
#pragma unroll 1
    for (int top = to - 1 - 32 * whole_warp(); top >= from; top -= kScan * kThreads) {
      u32 tried = 0;
      FOR_UNROLLED (i, kScan) {
        const int at = top - lane() - i * kThreads;
        const int needed = least_at(at), safe = max(at, from);
        const bool fits = (at >= from) & (at - needed >= earliest) & ((next < 0 ? next : token_at(safe)) == next);
        const bool first_agrees = (needed < 1) | (token_at(max(safe - 1, 0)) == last);
        tried |= (fits & first_agrees & ((needed < 2) | (token_at(max(safe - 2, 0)) == second))) << i;
      }
#pragma unroll 1
      for (u32 any = __reduce_or_sync(kAllLanes, tried); any; any &= any - 1) {
        const int at = top - lane() - (__ffs(any) - 1) * kThreads, cap = min(max(most, least_at(at)), at - earliest);
        const int token = tried & any & -any ? token_at(at) : -1;
        const auto is_beaten = [&] {
          return token == known_token &&
                 (known >= cap || !agrees(at, known) || !agrees(at, min(u32(at - 1 - odd_one), u32(known))));
        };
        bool counts = token >= 0 && !is_beaten();
        int repeat = 0;
#pragma unroll 1
        while (counts && repeat < min(cap, kShort) && agrees(at, repeat)) ++repeat;
#pragma unroll 1
        for (bool waits = counts && repeat == min(cap, kShort); const u32 lanes = __ballot_sync(kAllLanes, waits);) {
          const auto of_first = [&](int x) { return __shfl_sync(kAllLanes, x, __ffs(lanes) - 1); };
          const int longest = follow(of_first(at), of_first(repeat), of_first(cap));
          known_token = of_first(token), known = longest == of_first(cap) ? INT_MAX : longest;
          odd_one = of_first(at) - 1 - longest;
          if (lane() == __ffs(lanes) - 1) repeat = longest, waits = false;
          if (waits && is_beaten()) waits = counts = false;
          if (cap <= kShort) waits = false;
        }
        if (counts && repeat >= least_at(at)) visit(token, repeat);
      }
    }
  }

 private:
  static constexpr int kScan = 2 * kBatch, kShort = 6;

  static DEVICE int token_at(int at) { return kHasDrafts ? trt_sampler::token_at(at) : committed_token(at); }
  DEVICE int least_at(int at) const { return least + slope * (end - at); }
  DEVICE bool agrees(int at, int back) const { return token_at(at - 1 - back) == token_at(end - 1 - back); }

  // By a warp: the repeat at one position, which is known to be `repeat` or more.
  DEVICE int follow(int at, int repeat, int cap) const {
#pragma unroll 1
    for (; repeat < cap; repeat += 32 * kScan) {
      int stop = INT_MAX;
#pragma unroll
      for (int i = kScan - 1; i >= 0; --i) {
        const int back = min(repeat + 32 * i + int(lane()), cap - 1);
        stop = agrees(at, back) ? stop : back;
      }
      if ((stop = __reduce_min_sync(kAllLanes, stop)) < cap) return stop;
    }
    return cap;
  }
};

// What becomes of each token that follows a repeat. In Touch::kGreatest its tally is the repeat.
struct RepeatTouch {
  Touch::Pass pass;
  u32 tally;          // 0 leaves all tokens alone
  const u32* spared;  // a bitmask of tokens to leave alone, or null
};

// Returns whether this thread found any repeat. kTouches and kTests each leave out the code that the other needs.
template <bool kHasDrafts, bool kTouches, bool kTests>
DEVICE_CALL bool find_repeats(Repeats repeats, RepeatTouch touch) {
  if (!kTests) repeats = {repeats.earliest, repeats.end, repeats.least, repeats.most};
  bool found = false;
  Search<kHasDrafts>{repeats}.for_each([&](u32 id, int repeat) {
    found = true;
    if (kTouches && touch.tally && row().span.holds(id) && !(touch.spared && has_bit(touch.spared, id)))
      Touch{touch.pass}(id, touch.pass == Touch::kGreatest ? repeat : touch.tally);
  });
  return kTests && found;
}

DEVICE void touch_repeats(int window, int least, int most, RepeatTouch touch) {
  const Repeats repeats{window_start(window), row().position, least, most};
  row().depth ? find_repeats<true, true, true>(repeats, touch) : find_repeats<false, true, false>(repeats, touch);
}

DEVICE bool has_repeat(Repeats repeats) {
  return __syncthreads_or(row().depth ? find_repeats<true, true, true>(repeats, {})
                                      : find_repeats<false, false, true>(repeats, {}));
}
