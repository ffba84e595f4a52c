// The one pass over a row.
//
// Idea:      keep only each strip's maximum, and each chunk's maximum and sums. Whatever is decided later re-reads
//            the few strips that can matter, mostly from cache.
// Invariant: a chunk's sums are made in one fixed order, whichever block or variant streams it.
// Cost:      one read of the row, shared among the blocks of a cluster, which write into the leader's tables.
#pragma once

#include "logits.cuh"

namespace trt_sampler {

constexpr int kVectorsPerLane = kChunk / kVector / 32;

// A lane's part of a chunk. The warp's loads are coalesced, so four neighbouring lanes share each strip.
template <class T>
struct Chunk {
  Vector<T> vectors[kVectorsPerLane];

  static DEVICE int first_id(int chunk, int vector) { return chunk * kChunk + (vector * 32 + lane()) * kVector; }

  static DEVICE Chunk load(const char* address, int index, Span span) {
    const T* logits = reinterpret_cast<const T*>(address);
    Chunk chunk;
    if (reinterpret_cast<uintptr_t>(logits) % 16 == 0 && index * kChunk >= span.begin &&
        (index + 1) * kChunk <= span.end) {
#pragma unroll
      for (int v = 0; v < kVectorsPerLane; ++v) chunk.vectors[v] = Vector<T>::load_aligned(logits + first_id(index, v));
    } else {
#pragma unroll
      for (int v = 0; v < kVectorsPerLane; ++v) chunk.vectors[v] = Vector<T>::load(logits, first_id(index, v), span);
    }
    return chunk;
  }

  static DEVICE int own_strip(int chunk) { return chunk * 32 + lane() % 4 * 8 + lane() / 4; }
};

// From the ordered maximum of each of a lane's vectors: the lane's own, and the high half of its own strip's.
template <class TopOf>
DEVICE u32 maxima(TopOf top_of, u32& of_strip) {
  u32 tops[kVectorsPerLane];
#pragma unroll
  for (int v = 0; v < kVectorsPerLane; ++v) tops[v] = top_of(v);
  const u32 low = __byte_perm(tops[0], tops[1], 0x7632), high = __byte_perm(tops[2], tops[3], 0x7632);
  u32 pair = __vmaxu2(lane() & 2 ? high : low, __shfl_xor_sync(kAllLanes, lane() & 2 ? low : high, 2));
  pair = __vmaxu2(pair, __shfl_xor_sync(kAllLanes, pair, 1));
  of_strip = lane() & 1 ? pair >> 16 : pair & 0xffff;
  return max(max(tops[0], tops[1]), max(tops[2], tops[3]));
}

// Weight times its log2. Below the clamp the weight is 0, and -inf would make that a NaN.
DEVICE float moment_of(float bits) { return fast_exp2(bits) * fmaxf(bits, -200.f); }

// The sum over a chunk of each token's weight relative to `top`, or of its moment.
template <bool kMoment, class VectorAt>
DEVICE float chunk_sum(VectorAt vector_at, u32 ordered_top, float inverse_temperature) {
  const float top = unordered(max(ordered_top, kOrderedLowest)), scale = inverse_temperature * kLog2e;
  float sums[2] = {};
#pragma unroll
  for (int v = 0; v < kVectorsPerLane; ++v) {
    const auto vector = vector_at(v);
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      const float bits = (vector[i] - top) * scale;
      sums[i % 2] += kMoment ? moment_of(bits) : fast_exp2(bits);
    }
  }
  return Sum::in_warp(sums[0] + sums[1]);
}

// A NaN or +inf comes back as such, even where a ban would hide it.
DEVICE_CALL u32 dense_top(int first, u32 dropped) {
  const Floats values = dense_values(load_floats(row.logits, row.dtype, first, row.span), first);
  return values.top() < INFINITY ? ordered(values.without(dropped).top()) : kOrderedInfinity;
}

// The maxima after adjustments: edited and masked tokens drop out, and each strip's edits come back in.
template <class T>
DEVICE u32 adjusted_maxima(const Chunk<T>& chunk, int index, u32& of_strip) {
  const int strip = Chunk<T>::own_strip(index);
  const u32 edited = row.has_edits ? row.tables.edited[strip] : 0, of_own_strip = edited | ~allowed_bits(strip);
  const bool dense = has_dense_adjustments();
  const u32 top = maxima(
      [&](int v) {
        const u32 dropped = __shfl_sync(kAllLanes, of_own_strip, v, 4) >> lane() % 4 * kVector;
        return dense ? dense_top(Chunk<T>::first_id(index, v), dropped)
                     : ordered(chunk.vectors[v].without(dropped).top());
      },
      of_strip);
  if (!edited) return top;
  const float* edits = row.edit_values + edit_index(strip * kStrip);
  float best = -INFINITY;
  for (int i = 0; i < __popc(edited); ++i) best = fmaxf(best, edits[i]);
  of_strip = max(of_strip, ordered(best) >> 16);
  return max(top, ordered(best));
}

// These two read the chunk again, from cache, to spare the stream's registers.
DEVICE_CALL float adjusted_sum(int index, u32 top) {
  return chunk_sum<false>([&](int v) { return values_at(kAdjusted, Chunk<float>::first_id(index, v)); }, top,
                          row.inverse_temperature);
}

DEVICE_CALL float raw_moment(int index, u32 top) {
  return chunk_sum<true>([&](int v) { return values_at(kRaw, Chunk<float>::first_id(index, v)); }, top,
                         row.raw_inverse_temperature);
}

// Which chunks a warp streams, and where it reports.
struct Share {
  int first, stride;
  i64 to_leader;  // from an address in this block's tables to the same in the leader's

  template <class T>
  DEVICE T* in_leader(T* table) const {
    return reinterpret_cast<T*>(reinterpret_cast<char*>(table) + to_leader);
  }
};

// `chunk` is the warp's first, which the caller has loaded.
template <class T, bool kIsAdjusted>
DEVICE void stream_from(Chunk<T> chunk, Share share) {
  const int end = row.span.end_chunk();
  for (int index = share.first; index < end;) {
    const int strip = Chunk<T>::own_strip(index);
    const auto raw = [&](int v) { return chunk.vectors[v].opaque(); };
    ChunkSummary summary{};
    u32 best;
    summary.top = summary.raw_top = Max::in_warp(maxima([&](int v) { return ordered(chunk.vectors[v].top()); }, best));
    if (row.sums_raw) summary.raw_sum = chunk_sum<false>(raw, summary.raw_top, row.raw_inverse_temperature);
    if constexpr (kIsAdjusted) {
      share.in_leader(row.tables.best[kRaw])[strip] = best;
      summary.top = Max::in_warp(adjusted_maxima(chunk, index, best));
      if (row.sums_kept) summary.sum = adjusted_sum(index, summary.top);
    } else if (row.sums_kept) {
      summary.sum = chunk_sum<false>(raw, summary.top, row.inverse_temperature);
    }
    if (row.sums_raw && row.score_flags & Flag::ENTROPY) summary.raw_moment = raw_moment(index, summary.raw_top);
    share.in_leader(row.tables.best[kAdjusted])[strip] = best;
    if (lane() == 0) share.in_leader(row.tables.chunks)[index] = summary;

    index += share.stride;
    if (index < end) chunk = Chunk<T>::load(row.logits, index, row.span);
    if (row.lifts_purpose >= 0)
      share.in_leader(row.tables.lifts)[strip] = row.noise.lift(strip);  // while the loads fly
  }
}

template <class T, bool kIsAdjusted>
DEVICE_CALL void stream(Share share) {
  if (share.first < row.span.end_chunk())
    stream_from<T, kIsAdjusted>(Chunk<T>::load(row.logits, share.first, row.span), share);
}

template <bool kIsAdjusted>
DEVICE void stream_any_dtype(Share share) {
  if (row.dtype == kBfloat16) return stream<__nv_bfloat16, kIsAdjusted>(share);
  if (row.dtype == kFloat16) return stream<__half, kIsAdjusted>(share);
  stream<float, kIsAdjusted>(share);
}

// Each warp works these out for itself from the chunk table, which needs no barrier.
struct Tops {
  u32 adjusted, raw;  // ordered

  static DEVICE Tops of_row() {
    Tops tops{};
    for (int index = row.span.first_chunk() + lane(); index < row.span.end_chunk(); index += 32) {
      const ChunkSummary& chunk = row.tables.chunks[index];
      tops = {max(tops.adjusted, chunk.top), max(tops.raw, chunk.raw_top)};
    }
    return {Max::in_warp(tops.adjusted), Max::in_warp(tops.raw)};
  }
};

// Why a streamed row can give no token, or 0.
DEVICE int error_of(Tops tops) {
  if (tops.raw >= kOrderedInfinity) return RowError::RAW_NOT_FINITE;
  if (tops.adjusted >= kOrderedInfinity || row.error) return RowError::ADJUSTED_NOT_FINITE;
  return tops.adjusted < kOrderedLowest ? RowError::NOTHING_LEFT : 0;
}

// How logits turn into weights (the best token's is 1) and logprobs.
struct Softmax {
  float top, inverse_temperature, log_sum;

  DEVICE float scaled(float value) const { return __fmul_rn(value - top, inverse_temperature); }
  DEVICE float bits(float value) const { return (value - top) * (inverse_temperature * kLog2e); }
  DEVICE float weight(float value) const { return fast_exp2(bits(value)); }
  DEVICE Mass mass(float value) const { return to_mass(weight(value)); }
  DEVICE float logprob(float value) const { return scaled(value) - log_sum; }
};

// The mass of the whole adjusted row. Needs `row.sums_kept`.
DEVICE Mass streamed_mass(Softmax softmax) {
  Mass mass = 0;
  for (int index = row.span.first_chunk() + lane(); index < row.span.end_chunk(); index += 32) {
    const ChunkSummary& chunk = row.tables.chunks[index];
    mass += to_mass(chunk.sum * softmax.weight(unordered(chunk.top)));
  }
  return Sum::in_warp(mass);
}

// The raw row's softmax, and with Flag::ENTROPY its entropy. Needs `row.sums_raw`.
DEVICE Softmax streamed_raw_softmax(u32 raw_top, float& entropy) {
  Softmax softmax{unordered(max(raw_top, kOrderedLowest)), row.raw_inverse_temperature, 0};
  float sum = 0, moment = 0;
  for (int index = row.span.first_chunk() + lane(); index < row.span.end_chunk(); index += 32) {
    const ChunkSummary& chunk = row.tables.chunks[index];
    const float bits = softmax.bits(unordered(chunk.raw_top));
    sum += chunk.raw_sum * fast_exp2(bits);
    moment += chunk.raw_moment * fast_exp2(bits) + chunk.raw_sum * moment_of(bits);
  }
  sum = fmaxf(Sum::in_warp(sum), 1.f);  // 0 only for a row that is all -inf
  softmax.log_sum = logf(sum);
  entropy = softmax.log_sum - Sum::in_warp(moment) * kLn2 / sum;
  return softmax;
}

// The softmax of some other row, by a pass of this block alone. A NaN in the row gives a NaN sum.
DEVICE_CALL Softmax softmax_by_pass(const char* logits, int dtype, Span span, float inverse_temperature) {
  Softmax mine{-FLT_MAX, inverse_temperature, 0};
  float sum = 0;
#pragma unroll 2
  for (int first = threadIdx.x * kVector; first < span.end; first += kThreads * kVector) {
    const Floats values = load_floats(logits, dtype, first, span);
    const float before = mine.top;
    mine.top = fmaxf(before, values.top());
    sum *= mine.weight(before);
#pragma unroll
    for (int i = 0; i < kVector; ++i) sum += mine.weight(values[i]);
  }
  Softmax all{unordered(block_reduce<Max>(ordered(mine.top))), inverse_temperature, 0};
  all.log_sum = logf(max_or_nan(block_reduce<Sum>(sum * all.weight(mine.top)), 1.f));
  return all;
}

}  // namespace trt_sampler
