// The repetition, frequency and presence penalties, from a table of counts: an engine's, or the slot's own
// (row/counts.cuh). Beams take over each other's outputs, so their table has only the prompt. What no table has is
// walked, and makes edits.
//
// Idea: penalties nearly always lower logits, and then a strip's raw maximum bounds its adjusted one. So the stream
//       leaves them out, and only the tokens that the selection reads again are looked up.
// Cost: it follows the size of the kept set, not the history. Penalties that raise logits, and sums over the whole
//       row, have the stream find the tokens that have a count, and look those up.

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
    if (!row().plan.walks_counts) return;
    const int* tokens = items(row().header.tokens);
    const int end = row().header.length, counted = count_from;
    const int start = row().plan.looks_up_counts ? row().header.prompt_length : start_for(row().position);
#pragma unroll 1
    for (int first = start + threadIdx.x; first < end; first += 2 * kBatch * kThreads) {
      int ids[2 * kBatch];
      FOR_UNROLLED (i, 2 * kBatch) ids[i] = first + i * kThreads < end ? __ldg(tokens + first + i * kThreads) : -1;
      FOR_UNROLLED (i, 2 * kBatch) touch(ids[i], first + i * kThreads >= counted ? kCounted : kSeen);
    }
    if (UNLIKELY(threadIdx.x < row().depth) && end + int(threadIdx.x) >= start)
      touch(row().path[threadIdx.x], kCounted);
  }

  DEVICE float penalize(u32 id, float value, u32 tally) const;

  // Each operation rounds by itself, as the reference's do.
  DEVICE float by_tally(float value, u32 tally) const {
    const u32 count = tally & kCountMask;
    const float frequent = __fmul_rn(count, frequency_penalty);
    if (UNLIKELY(penalties_first) && count) value -= __fadd_rn(frequent, presence_penalty);
    if (tally & (kSeen | kCountMask))
      value = value > 0 ? __fdiv_rn(value, repetition_penalty) : __fmul_rn(value, repetition_penalty);
    return count && !penalties_first ? __fsub_rn(value, frequent) - presence_penalty : value;
  }
};
TRT_SAMPLER_FEATURE(Penalties, "penalties", kPenalty | Trait::kFromTensors | Trait::kInEngines);

// The row's table of counts, with what a lookup takes held in registers.
struct CountLookup {
  Penalties penalties = parameters<Penalties>();
  CountTable own = CountTable::of(shared_launch(), row().slot);
  const int* engine_counts = items(penalties.output_counts, nullptr);  // null for a slot's own table
  const u32* prompt_bitmask = items(penalties.prompt_bitmask, nullptr);
  int depth = row().depth;

  // The first loads of a lookup, which can be started ahead of it.
  struct Started {
    int count;  // an engine's, or a slot's cells
    u32 prompt_word;
  };
  DEVICE Started start(u32 id) const {
    return {engine_counts ? __ldg(engine_counts + id) : own.cells(id),
            prompt_bitmask ? __ldg(prompt_bitmask + id / 32) : 0};
  }

  // The penalised value. `walked` is the token's tally outside the table.
  DEVICE float operator()(float value, u32 id, u32 walked = 0) const { return finish(start(id), value, id, walked); }
  DEVICE float finish(Started started, float value, u32 id, u32 walked = 0) const {
    Occurrences found = engine_counts ? Occurrences{started.prompt_word >> id % 32 & 1, u32(max(started.count, 0))}
                                      : own.find(id, started.count);
    // The table lacks the drafts, each of which may push a token out of the window.
#pragma unroll 1
    for (int draft = 0; UNLIKELY(draft < depth); ++draft) {
      const int left = row().header.length + draft - penalties.penalty_window;
      found.counted += row().path[draft] == id;
      if (!engine_counts && left >= penalties.repetition_from && token_at(left) == id)
        left < penalties.count_from ? --found.seen : --found.counted;
    }
    return penalties.by_tally(value, found.tally() + (walked & kCountMask));
  }

  // A bit for each token that may have a count, and a byte for each of the vectors at first_of(0), first_of(1)...
  template <int kVectors, class FirstOf>
  DEVICE u32 may_count(FirstOf first_of) const {
    const Span span = row().span;
    const float* counts = reinterpret_cast<const float*>(engine_counts);
    const auto positive = [](const Floats& ints) {  // -inf, past the span, is negative
      u32 bits = 0;
      FOR_UNROLLED (i, kVector) bits |= static_cast<int>(ints.regs[i]) > 0 ? 1 << i : 0;
      return bits;
    };
    u32 bits = 0;
    if (!engine_counts) {
      FOR_UNROLLED (v, kVectors) bits |= own.may_hold(first_of(v)) << v * kVector;
    } else {
      FOR_UNROLLED (v, kVectors)
        if (prompt_bitmask && first_of(v) < span.end)
          bits |= __ldg(reinterpret_cast<const u8*>(prompt_bitmask) + first_of(v) / kVector) << v * kVector;
      if (kVectors > 1 && is_regular(counts, span)) {
        FOR_UNROLLED (v, kVectors) bits |= positive(Floats::load_regular(counts, first_of(v), span)) << v * kVector;
      } else {
#pragma unroll 1
        for (int v = 0; v < kVectors; ++v) bits |= positive(Floats::load(counts, first_of(v), span)) << v * kVector;
      }
    }
#pragma unroll 1
    for (int draft = 0; draft < depth; ++draft)
      FOR_UNROLLED (v, kVectors)
        if (const u32 at = row().path[draft] - first_of(v); at < kVector) bits |= 1 << (v * kVector + at);
    return bits;
  }

  // Starts the loads for a strip.
  DEVICE void prefetch_from(u32 id) const {
    if (row().span.holds(id)) engine_counts ? prefetch(engine_counts + id) : own.prefetch_from(id);
  }
};

DEVICE float Penalties::penalize(u32 id, float value, u32 tally) const {
  return row().plan.looks_up_counts ? CountLookup{}(value, id, tally) : by_tally(value, tally);
}

// By one thread: brings the slot's table up to the drafts that lead to `node`, and then `token`.
DEVICE_CALL void count_emitted(const Launch& launch, int node, int token) {
  const Penalties& penalties = parameters<Penalties>();
  const CountTable table = CountTable::of(launch, row().slot);
  const int length = row().header.length, end = length + (node ? row().depths[node] : 0) + 1;
#pragma unroll 1
  for (int at = end - 1; at >= max(penalties.start_for(end), length); --at) {
    table.add<true>(penalties.key_at(at, token), 1);
    if (node) token = row().drafts[node], node = row().parents[node];
  }
#pragma unroll 1
  for (int at = penalties.start_for(length); at < min(penalties.start_for(end), length); ++at)
    table.remove(penalties.key_at(at, token_at(at)));
  parameters<Penalties>(row().record).counted = end + 1;
}
