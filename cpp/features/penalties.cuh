// The repetition, frequency and presence penalties, from a table of counts: an engine's, or the slot's own
// (row/counts.cuh). Beams, and short histories under a sum over the whole row, walk their tokens and make edits.
//
// Idea: penalties nearly always lower logits, and then a strip's raw maximum bounds its adjusted one. So the stream
//       leaves them out, and only the tokens that the selection reads again are looked up.
// Cost: it follows the size of the kept set, not the history. Penalties that raise logits, and sums over the whole
//       row, have the stream read the counts too.

// Each operation rounds by itself, as the reference's do.
template <class Divide>
DEVICE float penalized(float value, u32 tally, float repetition, float frequency, float presence, Divide divide) {
  if (tally & (kSeen | kCountMask)) value = value > 0 ? divide(value) : __fmul_rn(value, repetition);
  return tally & kCountMask ? __fsub_rn(value, __fmul_rn(tally & kCountMask, frequency)) - presence : value;
}

// The steps of __fdiv_rn() without its branch, for many values and one divisor. Both must be moderate.
struct Divider {
  float divisor, inverse;

  static DEVICE bool is_moderate(float value) { return (value > 0x1p-40f) & (value < 0x1p40f); }
  static DEVICE Divider by(float divisor) {
    const float rough = __fdividef(1, divisor);
    return {divisor, fmaf(rough, fmaf(-divisor, rough, 1), rough)};
  }
  DEVICE float operator()(float value) const {
    const float rough = __fmul_rn(inverse, value);
    return fmaf(inverse, fmaf(-divisor, rough, value), rough);
  }
};

struct Penalties {
  TRT_SAMPLER_FIELDS((List<int>, output_counts) (List<u32>, prompt_bitmask) (float, repetition_penalty)
                     (float, frequency_penalty) (float, presence_penalty) (int, repetition_from) (int, count_from)
                     (int, penalty_window) (int, counted) (int, penalties_first));

  DEVICE Use settle(int) const {
    return (repetition_penalty != 1) | (frequency_penalty != 0) | (presence_penalty != 0) ? kOn : kOff;
  }
  DEVICE bool only_lowers() const {
    return (repetition_penalty >= 1) & (frequency_penalty >= 0) & (presence_penalty >= 0);
  }

  // The first position that matters to a sequence of this length.
  DEVICE int start_for(int length) const { return max(repetition_from, length - penalty_window); }
  DEVICE u32 key_at(int position, int token) const { return CountTable::key_of(token, position >= count_from); }

  DEVICE void mark(const Touch& touch) const {
    if (row().plan.looks_up_counts) return;
    const int* tokens = items(row().header.tokens);
    const int end = row().header.length, counted = count_from, start = start_for(row().position);
#pragma unroll 1
    for (int first = start + threadIdx.x; first < end; first += kBatch * kThreads) {
      int ids[kBatch];
      FOR_UNROLLED (i, kBatch) ids[i] = first + i * kThreads < end ? __ldg(tokens + first + i * kThreads) : -1;
      FOR_UNROLLED (i, kBatch) touch(ids[i], first + i * kThreads >= counted ? kCounted : kSeen);
    }
    if (UNLIKELY(threadIdx.x < row().depth) && end + int(threadIdx.x) >= start)
      touch(row().path[threadIdx.x], kCounted);
  }

  DEVICE float penalize(u32 id, float value, u32 tally) const {
    return row().plan.looks_up_counts ? by_counts(value, id) : by_tally(value, tally);
  }

  DEVICE float by_counts(float value, u32 id) const {
    Occurrences found =
        is_own() ? own_table()[id] : Occurrences{prompt_bits(id) & 1, u32(max(__ldg(items(output_counts) + id), 0))};
#pragma unroll 1
    for (int draft = 0; draft < row().depth;
         ++draft) {  // the table lacks the drafts, each of which may push a token out
      const int left = row().header.length + draft - penalty_window;
      found.counted += row().path[draft] == id;
      if (is_own() && left >= repetition_from && token_at(left) == id)
        left < count_from ? --found.seen : --found.counted;
    }
    return by_tally(value, found.tally());
  }

  // Where the counts lie side by side, one load serves all eight. The others are taken a token at a time.
  DEVICE Floats by_counts(Floats values, u32 first) const {
    if (first >= row().span.end) return values;
    u32 bits = 0;
    if (is_own() && !own_table().shape.has_cells) {
      bits = own_table().may_hold(first);
    } else {
      const Tallies tallies = is_own() ? own_tallies(first) : engine_tallies(first);
      const u32 unsure_from = row().depth | penalties_first || !Divider::is_moderate(repetition_penalty) ? 1 : kUnsure;
      const Divider divider = Divider::by(repetition_penalty);
      const float frequency = frequency_penalty, presence = presence_penalty;
      FOR_UNROLLED (i, kVector) {
        const bool is_unsure = (tallies.of[i] >= unsure_from) | (values[i] > 0) & !Divider::is_moderate(values[i]);
        bits |= is_unsure ? 1 << i : 0;
        values.set(i,
                   penalized(values[i], is_unsure ? 0 : tallies.of[i], divider.divisor, frequency, presence, divider));
      }
    }
#pragma unroll 1
    for (int draft = 0; draft < row().depth; ++draft)
      bits |= row().path[draft] - first < kVector ? 1 << row().path[draft] - first : 0;
#pragma unroll 1
    for (; bits; bits &= bits - 1) {
      const u32 index = __ffs(bits) - 1;
      if (first + index >= row().span.end) break;
      float value = values[0];
#pragma unroll
      for (int i = 1; i < kVector; ++i) value = i == index ? values[i] : value;
      value = by_counts(value, first + index);
      FOR_UNROLLED (i, kVector) values.set(i, i == index ? value : values[i]);
    }
    return values;
  }

  // Starts the loads for a strip.
  DEVICE void prefetch_from(u32 id) const {
    if (row().span.holds(id)) is_own() ? own_table().prefetch_from(id) : prefetch(items(output_counts) + id);
  }

 private:
  DEVICE float by_tally(float value, u32 tally) const {
    if (UNLIKELY(penalties_first) && tally & kCountMask)
      value -= __fadd_rn(__fmul_rn(tally & kCountMask, frequency_penalty), presence_penalty), tally = kSeen;
    return penalized(value, tally, repetition_penalty, frequency_penalty, presence_penalty,
                     [&](float above) { return __fdiv_rn(above, repetition_penalty); });
  }

  static DEVICE bool is_own() { return row().plan.has_table; }
  static DEVICE CountTable own_table() { return CountTable::of(shared_launch(), row().slot); }

  static constexpr u32 kUnsure = ~0u;  // the tally of a token that has to be looked up
  struct Tallies {
    u32 of[kVector];
  };

  static DEVICE Tallies own_tallies(u32 first) {
    const uint4 cells = __ldg(reinterpret_cast<const uint4*>(own_table().memory) + first / kVector);
    const u32 pairs[] = {cells.x, cells.y, cells.z, cells.w};
    Tallies tallies;
    FOR_UNROLLED (i, kVector) {
      const Occurrences found = CountTable::in_cells(pairs[i / 2] >> i % 2 * 16);
      tallies.of[i] = CountTable::is_whole(found) ? found.tally() : kUnsure;
    }
    return tallies;
  }

  DEVICE Tallies engine_tallies(u32 first) const {
    const Floats counts = Floats::load(reinterpret_cast<const float*>(items(output_counts)), first, row().span);
    const u32 seen = prompt_bits(first);
    Tallies tallies;
    FOR_UNROLLED (i, kVector)  // -inf, past the span, is negative
      tallies.of[i] = max(static_cast<int>(counts.regs[i]), 0) | (seen >> i & 1 ? kSeen : 0);
    return tallies;
  }

  DEVICE u32 prompt_bits(u32 id) const {
    return prompt_bitmask.at ? __ldg(items(prompt_bitmask) + id / 32) >> id % 32 : 0;
  }
};
TRT_SAMPLER_FEATURE(Penalties, "penalties", kPenalty | Trait::kFromTensors | Trait::kInEngines);

// By one thread: brings the slot's table up to the drafts that lead to `node`, and then `token`.
DEVICE_CALL void count_emitted(const Launch& launch, int node, int token) {
  const Penalties& penalties = parameters<Penalties>();
  const CountTable table = CountTable::of(launch, row().slot);
  const int length = row().header.length, end = length + (node ? row().depths[node] : 0) + 1;
#pragma unroll 1
  for (int at = end - 1; at >= max(penalties.start_for(end), length); --at) {
    table.add(penalties.key_at(at, token), 1);
    if (node) token = row().drafts[node], node = row().parents[node];
  }
#pragma unroll 1
  for (int at = penalties.start_for(length); at < min(penalties.start_for(end), length); ++at)
    table.remove(penalties.key_at(at, token_at(at)));
  parameters<Penalties>(row().record).counted = end + 1;
}
