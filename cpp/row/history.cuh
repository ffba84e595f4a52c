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
#pragma unroll 1
  for (int at = end - 1 - threadIdx.x; at >= from; at -= kThreads)
    greatest = max(greatest, key_at(at, token_at(at), greatest));
  return block_reduce<Max>(greatest);
}

// A thread takes so many positions at once: `top`, and then every kThreads-th before it. A set of them is a bit for
// each.
struct Positions {
  static constexpr int kCount = 16;
  static constexpr u32 kAll = (1 << kCount) - 1;
  int top;
  const int* tokens = items(row().header.tokens);

  DEVICE int first_of(u32 bits) const { return top - (__ffs(bits) - 1) * kThreads; }
  DEVICE u32 from(int least) const { return top < least ? 0 : ~(~1u << min(u32(top - least) / kThreads, kCount - 1)); }

  // Those of `bits` whose token, `offset` places on, passes a test. Those tokens must be committed ones.
  template <class Test>
  DEVICE u32 where(u32 bits, int offset, Test test) const {
    const int* own = tokens + top + offset;
    int found[kCount];
    if (bits == kAll) {
      FOR_UNROLLED (i, kCount) found[i] = __ldg(own - i * kThreads);
    } else {
      FOR_UNROLLED (i, kCount) found[i] = bits >> i & 1 ? __ldg(own - i * kThreads) : 0;
    }
    u32 passed = 0;
    FOR_UNROLLED (i, kCount) passed |= test(found[i]) ? 1 << i : 0;
    return passed & bits;
  }
  DEVICE u32 having(u32 bits, int offset, int token) const {
    if (uniform(__popc(bits) > 2)) return where(bits, offset, [&](int other) { return other == token; });
    const u32 first = bits & -bits, second = bits ^ first;
    const auto at = [&](u32 bit) { return bit ? __ldg(tokens + first_of(bit) + offset) : token; };
    return (at(first) == token ? first : 0) | (at(second) == token ? second : 0);
  }
};

// A bit for the low bits of each of some ids, which rules out most other tokens. It borrows the list.
struct IdFilter {
  static constexpr u32 kWords = 4 * kThreads;

  static DEVICE void clear() { reinterpret_cast<uint4*>(scratch().tallies)[threadIdx.x] = {}; }
  DEVICE void add(const int* ids, int count) const {
    FOR_BLOCK (index, count) atomicOr(&word_of(__ldg(ids + index)), 1u << __ldg(ids + index) % 32);
  }
  DEVICE bool operator()(u32 id) const { return word_of(id) >> id % 32 & 1; }

 private:
  static DEVICE u32& word_of(u32 id) { return scratch().tallies[id / 32 % kWords]; }
};

// The same from `from` on, at a cost that follows the new tokens alone. `memo` is a parameter, which holds a length and
// the result up to there. Whichever of a slot's blocks writes it, it writes the same, and at once. A first step has
// many new tokens, so add_ids(filter) then names those for which the key can be other than 0.
template <class AddIds, class KeyAt>
DEVICE u32 greatest_by_memo(const u64& memo, int from, AddIds add_ids, KeyAt key_at) {
  const int length = row().header.length;
  const u64 known = memo >> 32 <= length ? memo : 0;
  const i64 offset = reinterpret_cast<const char*>(&memo) - reinterpret_cast<const char*>(&row());
  u32 greatest = known;
  int begin = max(int(known >> 32), from);
  if (UNLIKELY(length - begin > kThreads)) {
    IdFilter::clear(), __syncthreads(), add_ids(IdFilter{}), __syncthreads();
    prefetch_tokens(begin, length);
#pragma unroll 1
    for (Positions own{length - 1 - int(threadIdx.x)}; own.top >= begin; own.top -= Positions::kCount * kThreads) {
#pragma unroll 1
      for (u32 bits = own.where(own.from(begin), 0, IdFilter{}); bits; bits &= bits - 1)
        greatest = max(greatest, key_at(own.first_of(bits), committed_token(own.first_of(bits)), greatest));
    }
    greatest = block_reduce<Max>(greatest), begin = length;
  }
#pragma unroll 1
  for (int end = length;; begin = length, end = row().position) {  // then the drafts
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

// Most positions fail on the few tokens before them, which are loaded for many at once. But in looping text nearly
// every position has a long repeat, and the same token. So a warp follows long ones together, and remembers the last.
// An earlier position that cannot beat it nearly always fails as far back as that one did, or on the same token of the
// text.
struct Search : Repeats {
  // Calls visit(token at the position, repeat), at least for each token's longest repeat.
  template <class Visit>
  DEVICE void for_each(Visit visit) {
    const int needed = max(least_at(to - 1), 0), deepest = max(most, least_at(from));
    from = max(from, earliest + needed);
    prefetch_tokens(from, to);
    bool is_looping = false;
#pragma unroll 1
    for (Positions own{to - 1 - int(threadIdx.x)}; uniform(own.top >= from); own.top -= Positions::kCount * kThreads) {
      u32 open = own.from(from), drafted = open & own.from(length);
      open ^= drafted;
      if (UNLIKELY(is_looping)) open &= ~beaten(own, open);
      if (next >= 0 || !deepest) open = next >= 0 ? own.having(open, 0, next) : open & ~own.having(open, 0, -1);
#pragma unroll 1
      for (int back = 0; uniform(open) && (back < kShort || back == deepest); ++back) {
        const u32 longer =
            back < deepest ? own.having(open & own.from(earliest + back + 1), -1 - back, token_at(end - 1 - back)) : 0;
        int before = -1;
#pragma unroll 1
        for (u32 ended = back >= needed ? open ^ longer : 0; ended; ended &= ended - 1) {
          const int at = own.first_of(ended), token = __ldg(tokens + at);
          if (token != before && back >= least_at(at)) visit(before = token, back);
        }
        open = longer;
      }
      if (drafted && (least_at(own.top) < 1 || agrees(own.top, 0)) && (next < 0 || token_at(own.top) == next))
        open |= drafted;
#pragma unroll 1
      for (int sifted_by = -1; uniform(open); open &= open - 1) {
        if (sifted_by != known.at && uniform(__popc(open) > 4))
          open &= ~beaten(own, open & ~drafted), sifted_by = known.at, is_looping = true;
        follow_positions(open ? own.first_of(open) : -1, visit);
      }
    }
  }

 private:
  static constexpr int kShort = 6;

  const int* tokens = items(row().header.tokens);
  int length = row().header.length;

  // The last long repeat. Its length is INT_MAX if no earlier position can have a longer one.
  struct {
    int at = -1, token = -1, length = 0, odd_one = 0;
  } known;

  DEVICE int token_at(int at) const { return LIKELY(at < length) ? __ldg(tokens + at) : row().path[at - length]; }
  DEVICE int least_at(int at) const { return least + slope * (end - at); }
  DEVICE bool agrees(int at, int back) const { return token_at(at - 1 - back) == token_at(end - 1 - back); }

  // Most of those positions that cannot beat the known one.
  DEVICE u32 beaten(Positions own, u32 bits) const {
    const u32 alike = own.having(bits & ~own.from(known.at), 0, known.token);
    if (known.length == INT_MAX) return alike;
    const u32 may_be_longer = alike & own.from(earliest + known.length + 1);
    return alike & ~own.having(may_be_longer, -1 - known.length, token_at(end - 1 - known.length));
  }

  // By a warp. Each lane has a position, or -1.
  template <class Visit>
  DEVICE void follow_positions(int at, Visit visit) {
    const int cap = min(max(most, least_at(at)), at - earliest), token = at < 0 ? -1 : token_at(at);
#pragma unroll 1
    for (bool waits = token >= 0;;) {
      if (waits && at < known.at && token == known.token)
        waits = known.length < cap && agrees(at, known.length) &&
                agrees(at, min(u32(at - 1 - known.odd_one), u32(known.length)));
      const u32 lanes = __ballot_sync(kAllLanes, waits);
      if (!lanes) return;
      const auto of_first = [&](int x) { return __shfl_sync(kAllLanes, x, __ffs(lanes) - 1); };
      const int followed = of_first(at), longest = follow(followed, of_first(cap));
      known = {followed, of_first(token), longest == of_first(cap) ? INT_MAX : longest, followed - 1 - longest};
      if (lane() != __ffs(lanes) - 1) continue;
      waits = false;
      if (longest >= least_at(at)) visit(token, longest);
    }
  }

  // By a warp: the repeat at one position. The first round covers the drafts, and most repeats.
  DEVICE int follow(int at, int cap) const {
    int repeat = 0;
#pragma unroll 1
    for (; repeat <= row().depth; repeat += 32) {
      const u32 stops = __ballot_sync(kAllLanes, repeat + int(lane()) >= cap || !agrees(at, repeat + lane()));
      if (stops) return repeat + __ffs(stops) - 1;
    }
    return common_suffix(tokens + at, tokens + end, repeat, cap);
  }
};

// What becomes of each token that follows a repeat.
struct RepeatTouch {
  Touch::Pass pass;
  u32 tally;          // 0 stands for DRY's level, which marking notes in `scratch().repeats`
  const u32* spared;  // a bitmask of tokens to leave alone, or null
};

// Returns whether this thread found any repeat.
template <bool kTouches>
DEVICE_CALL bool find_repeats(Repeats repeats, RepeatTouch how) {
  if (kTouches) repeats = {repeats.earliest, repeats.end, repeats.least, repeats.most};
  bool found = false, notes = how.pass == Touch::kMark && !how.tally;
  const Touch touch{how.pass};
  Search search;
  static_cast<Repeats&>(search) = repeats;
  search.for_each([&](u32 id, int repeat) {
    found |= static_cast<int>(id) >= 0;
    if (!kTouches || !touch.span.holds(id) || (how.spared && has_bit(how.spared, id))) return;
    const u32 level_and_id = (repeat - repeats.least + 1) << kIdBits | id;
    how.tally || how.pass == Touch::kMark ? touch(id, how.tally) : touch.raise_level(level_and_id);
    if (!notes) return;
    const int index = atomicAdd(&row().num_repeats, 1);
    if ((notes = index < kMaxRepeats)) scratch().repeats[index] = level_and_id;
  });
  return found;
}

DEVICE void touch_repeats(int window, int least, int most, RepeatTouch how) {
  if (how.tally || how.pass == Touch::kMark || row().num_repeats > kMaxRepeats)
    return void(find_repeats<true>({window_start(window), row().position, least, most}, how));
  FOR_BLOCK (index, row().num_repeats) Touch{how.pass}.raise_level(scratch().repeats[index]);
}

DEVICE bool has_repeat(Repeats repeats) { return __syncthreads_or(find_repeats<false>(repeats, {})); }
