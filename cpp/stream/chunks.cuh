// The one pass over a row, a chunk at a time.
//
// Idea:      keep only each strip's maximum, and each chunk's maximum and sums. Whatever is decided later re-reads
//            the few strips that can matter, mostly from cache.
// Invariant: a chunk's sums are made in one fixed order, whichever block streams it.
// Cost:      one read of the row, shared among the blocks of a cluster.

constexpr int kVectorsPerLane = kChunk / kVector / 32;

DEVICE u32 first_id_in(u32 chunk, int vector) { return chunk * kChunk + (vector * 32 + lane()) * kVector; }
DEVICE u32 own_strip_in(u32 chunk) { return chunk * kStripsPerChunk + lane() % 4 * 8 + lane() / 4; }

// How the stream reads. The LM head has just left some of the logits in L2. A batch too large to fit would push those
// out before it reaches them, so there the lines that have been read are the first to go.
struct Streamer {
  u64 policy;

  static DEVICE Streamer of(const Launch& launch) {
    u64 normal, first;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
    return {launch.pacing.exceeds_l2 ? first : normal};
  }

  DEVICE uint4 operator()(const uint4* address) const {
    uint4 regs;
    asm volatile("ld.global.nc.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(regs.x), "=r"(regs.y), "=r"(regs.z), "=r"(regs.w)
                 : "l"(address), "l"(policy));
    return regs;
  }
};

// A lane's part of a chunk. The warp's loads are coalesced.
template <class T>
struct Chunk {
  Vector<T> vectors[kVectorsPerLane];

  // Of vector_at(first id). The rolled form has that code only once, and shifts since registers have no index.
  template <bool kRolled = false, class VectorAt>
  static DEVICE Chunk of(u32 index, VectorAt vector_at) {
    Chunk chunk{};
#pragma unroll(kRolled ? 1 : kVectorsPerLane)
    for (int v = 0; v < kVectorsPerLane; ++v)
      chunk = {chunk.vectors[1], chunk.vectors[2], chunk.vectors[3], vector_at(first_id_in(index, v))};
    return chunk;
  }

  static DEVICE Chunk load(const char* address, u32 index, Span span, Streamer streamer) {
    const T* logits = reinterpret_cast<const T*>(address);
    const T* mine = logits + first_id_in(index, 0);
    const auto at = [&](u32 first) { return mine + (first - first_id_in(index, 0)); };
    if (is_whole(logits, index * kChunk, kChunk, span))
      return of(index, [&](u32 first) { return Vector<T>::load_aligned(at(first), streamer); });
    if (is_regular(logits, span))
      return of(index, [&](u32 first) { return Vector<T>::load_regular(logits, first, span); });
    if (span.surrounds(index * kChunk, kChunk))
      return of(index, [&](u32 first) { return Vector<T>::load_unaligned(at(first)); });
    const u32 ahead = index * kChunk + lane() * kStrip;  // these loads wait for each other, so start them all
    if (span.holds(ahead)) prefetch(logits + ahead);
    return of<true>(index, [&](u32 first) { return Vector<T>::load(logits, first, span); });
  }
};

// The maximum of this lane's own strip, or NaN. Four neighbouring lanes share each strip, and each lane has a part
// of four strips, so they trade maxima until each holds one.
DEVICE float own_strip_top(float4 tops) {
  const auto [a, b, c, d] = tops;
  const bool far = lane() & 2, odd = lane() & 1;
  const float first = max_or_nan(far ? c : a, __shfl_xor_sync(kAllLanes, far ? a : c, 2));
  const float second = max_or_nan(far ? d : b, __shfl_xor_sync(kAllLanes, far ? b : d, 2));
  return max_or_nan(odd ? second : first, __shfl_xor_sync(kAllLanes, odd ? first : second, 1));
}

template <class T>
DEVICE float own_strip_top(const Chunk<T>& chunk) {
  const auto a = chunk.vectors[0].top(), b = chunk.vectors[1].top(), c = chunk.vectors[2].top(),
             d = chunk.vectors[3].top();
  if constexpr (Vector<T>::kIsFloat) {
    return own_strip_top(float4{a, b, c, d});
  } else {
    const bool far = lane() & 2, odd = lane() & 1;
    using Pair = typename Vector<T>::Pair;
    const auto fold = [](Pair left, Pair right) { return __hmax2_nan(Pair{left.x, right.x}, Pair{left.y, right.y}); };
    const Pair low = fold(a, b), high = fold(c, d);
    Pair pair = __hmax2_nan(far ? high : low, __shfl_xor_sync(kAllLanes, far ? low : high, 2));
    pair = __hmax2_nan(pair, __shfl_xor_sync(kAllLanes, pair, 1));
    return static_cast<float>(odd ? pair.y : pair.x);
  }
}

// Weight times its log2. Below the clamp the weight is 0, and -inf would make that a NaN.
DEVICE float moment_of(float bits) { return fast_exp2(bits) * fmaxf(bits, -200.f); }

struct Sums {
  float weight, moment;

  // The same sums for a higher top, below which the old one has this log2 of a weight.
  DEVICE Sums lowered_by(float bits) const {
    return {weight * fast_exp2(bits), moment * fast_exp2(bits) + weight * moment_of(bits)};
  }

  // The weight of the whole warp. If asked, it also writes the moment.
  DEVICE float total(bool with_moment, float& place) const {
    if (UNLIKELY(with_moment)) {
      const float all = Sum::in_warp(moment);
      if (lane() == 0) place = all;
    }
    return Sum::in_warp(weight);
  }
};

// A lane's sums. Both come from one walk, or the compiler would hold every weight for a second.
template <bool kWithMoment, class T>
DEVICE Sums lane_sums(const Chunk<T>& chunk, Softmax softmax) {
  float chains[2] = {}, moment = 0;  // two chains of additions are in flight
  FOR_UNROLLED (v, kVectorsPerLane) {
    const Vector<T> vector = chunk.vectors[v].opaque();
    FOR_UNROLLED (i, kVector) {
      chains[i % 2] += softmax.weight(vector[i]);
      if (kWithMoment) moment += moment_of(softmax.bits(vector[i]));
    }
  }
  return {chains[0] + chains[1], moment};
}

template <class T>
DEVICE Sums lane_sums(const Chunk<T>& chunk, Softmax softmax, bool with_moment) {
  return UNLIKELY(with_moment) ? lane_sums<true>(chunk, softmax) : lane_sums<false>(chunk, softmax);
}

// The clamp keeps a chunk that is all -inf from making NaNs.
DEVICE Softmax below(u32 top, float inverse_temperature) {
  return {unordered(max(top, kOrderedLowest)), inverse_temperature};
}

// How far a strip's best score can be above its chunk's top.
DEVICE u16 strip_bound(const Noise& noise, u32 strip, u32 top, u32 chunk_top) {
  return __half_as_ushort(__float2half_ru(below(chunk_top, row().inverse_temperature).scaled(unordered(top)) +
                                          Noise::lift(noise.hash(strip))));
}

// Which chunks a warp streams: the cluster's blocks take turns, 16 chunks each.
struct Share {
  u32 first, stride;

  static DEVICE Share of(u32 rank, u32 blocks, Span span) {
    return {span.first_chunk() + rank * kWarps + whole_warp(), blocks * kWarps};
  }
  static DEVICE Share of_row() {
    return row().plan.streams_alone ? of(0, 1, row().span) : of(Cluster().rank, Cluster().size, row().span);
  }
  static DEVICE u32 rank_for(u32 chunk, u32 blocks, Span span) {
    return (chunk - span.first_chunk()) / kWarps & (blocks - 1);
  }
};

// The pass over a row that nothing adjusts. `chunk` is the warp's first, and load(index) gives the others.
// kInBody is for the kernel's own body: no feature prepares the row, it needs no moment, and its tables lie in shared
// memory.
template <bool kInBody, class T, class Load>
DEVICE void stream_from(Chunk<T> chunk, Share share, u32 end, Load load) {
  Plan plan = row().plan;
  Tables tables = Tables::of_row(kInBody ? kPlain : kRaw);
  u32 row_top = 0;
#pragma unroll 1
  for (u32 index = share.first; index < end;) {
    // Kept across a wide chunk they would be spilled, and the stream pushes spills out of the cache.
    if (sizeof(T) == sizeof(float)) plan = row().plan, tables = Tables::of_row();
    const u32 strip = own_strip_in(index), top = ordered(own_strip_top(chunk)), chunk_top = Max::in_warp(top);
    const auto sum = [&](float inverse_temperature, bool with_moment, float& moment) {
      return lane_sums(chunk, below(chunk_top, inverse_temperature), with_moment).total(with_moment, moment);
    };
    ChunkSummary summary{chunk_top, chunk_top};
    float2& moments = tables.moments()[index];
    if (plan.sums_raw) summary.raw_sum = sum(row().raw_inverse_temperature, !kInBody && plan.sums_moment, moments.y);
    if (plan.sums_kept) summary.sum = sum(row().inverse_temperature, !kInBody && plan.sums_kept_moment, moments.x);
    tables.best(kAdjusted)[strip] = top >> 16;
    if (lane() == 0) tables.summaries()[index] = summary;
    index += share.stride;
    if (index < end) chunk = load(index);
    row_top = max(row_top, chunk_top);
    if (sizeof(T) == sizeof(float)) tables = Tables::of_row();
    if (plan.has_noise_bounds)  // while the loads fly
      tables.bounds(false)[strip] = strip_bound(row().noise(row().purpose), strip, top, chunk_top);
  }
  if (lane() < 2) atomicMax(&row().tops[lane()], row_top);
}
