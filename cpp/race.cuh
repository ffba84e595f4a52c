// The draw: the kept token with the greatest (logit - top) / T - log E wins.
//
// Idea:      a strip's maximum plus its lift bounds every score in it. So the most promising strips are scored
//            first, and then only those whose bound still beats the best score: a few dozen.
// Invariant: bounds only skip tokens that cannot win, so the order of the work cannot change the winner.
#pragma once

#include "kept.cuh"

namespace trt_sampler {

// A race may take a handicap: handicap(value, id) <= 0 is added to a token's score, and -inf takes it out.
struct NoHandicap {
  DEVICE float operator()(float, int) const { return 0; }
};

// The key of a token's score, or 0 if it cannot win.
template <class Handicap>
DEVICE Key score_of(Key token, Softmax softmax, const Noise& noise, Handicap handicap, uint2 strip_hash) {
  const float value = value_of(token);
  const float score = softmax.scaled(value) + handicap(value, id_of(token)) + noise.gumbel(id_of(token), strip_hash);
  return score > -INFINITY ? make_key(score, id_of(token)) : 0;
}

template <class Handicap>
DEVICE Key score_of(Key token, Softmax softmax, const Noise& noise, Handicap handicap) {
  return score_of(token, softmax, noise, handicap, noise.hash(static_cast<u32>(id_of(token)) / kStrip));
}

// Each race returns the winner's id, or -1 if there is none.
template <class Handicap>
DEVICE_CALL int race_in_list(Softmax softmax, Noise noise, Handicap handicap) {
  Key best = 0;
#pragma unroll 1
  for (int index = threadIdx.x; index < row.kept.count; index += kThreads)
    best = max(best, score_of(scratch.list[index], softmax, noise, handicap));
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
  u32 reach = Entries{{pairs.x, pairs.y, pairs.z, pairs.w}}.at_least(floor >> 48);
#pragma unroll 1
  for (u32 left = static_cast<u32>(floor) ? reach : 0; left; left &= left - 1)
    if (strips.ceiling(first_strip + __ffs(left) - 1) < floor) reach ^= left & -left;
  return ~reach;
}

template <class Visit>
DEVICE void for_own_bounds(Strips strips, Key floor, Softmax softmax, Visit visit) {
  const Tables tables = Tables::of_row();
  const u32 end = row.span.end_strip();
#pragma unroll 1
  for (u32 first = row.span.first_strip() + threadIdx.x * kVector; first < end; first += kThreads * kVector) {
    const uint4 words = *reinterpret_cast<const uint4*>(tables.bounds() + first);
    Bounds bounds{{{words.x, words.y, words.z, words.w}},
                  softmax.scaled(unordered(tables.summaries()[first / kStripsPerChunk].top))};
    if (UNLIKELY(floor > kAnyFinite))
      bounds.above_chunk = bounds.above_chunk.without(strips_below(strips, floor, first));
    if (bounds.chunk > -INFINITY) visit(bounds, first);
  }
}

// For a race whose noise the stream did not foresee, or after the list has taken the bounds' place.
DEVICE_CALL void make_bounds(Noise noise) {
  const Tables tables = Tables::of_row();
  __syncthreads();  // the list may still be being read
#pragma unroll 1
  for (u32 strip = row.span.first_strip() + threadIdx.x; strip < row.span.end_strip(); strip += kThreads) {
    const u32 chunk_top = tables.summaries()[strip / kStripsPerChunk].top;
    tables.bounds()[strip] =
        strip_bound(noise, strip, min(tables.best(kAdjusted)[strip] << 16 | 0xffffu, chunk_top), chunk_top);
  }
}

// A score that the bounds of about `count` threads reach, or -inf.
DEVICE float score_for_best(Strips strips, Key floor, Softmax softmax, u32 count) {
  constexpr float kHighest = 27, kBinsPerUnit = 16;  // -log E is at most 38 log 2
  reset_scratch();
  float best = -INFINITY;
  for_own_bounds(strips, floor, softmax, [&](const Bounds& bounds, u32) { best = fmaxf(best, bounds.greatest()); });
  count_in_bin(__float2uint_rz((kHighest - best) * kBinsPerUnit));
  __syncthreads();
  const Crossing crossing = Crossing::at(count);
  return crossing.found() ? kHighest - (crossing.bin + 1) / kBinsPerUnit : -INFINITY;
}

// The best score among the picked strips' tokens whose own bound reaches `least_score`.
template <class Handicap>
DEVICE Key race_in_picked(Picked picked, float least_score, Key floor, Softmax softmax, const Noise& noise,
                          Handicap handicap) {
  const Reader reader(kAdjusted);
  Key best = 0;
  for_vectors(picked, reader, [&](u32 first) {
    const uint2 strip_hash = noise.hash(first / kStrip);
    const float below_top = __fdividef(least_score - Noise::lift(strip_hash), softmax.inverse_temperature);
    const float least = fmaxf(__fadd_rd(softmax.top, below_top), value_of(floor));
#pragma unroll 1
    for (u32 bits = reader.may_reach(first, least); bits; bits &= bits - 1) {
      const u32 id = first + __ffs(bits) - 1;
      const Key token = make_key(reader[id], id);
      if (token >= floor && value_of(token) >= least)
        best = max(best, score_of(token, softmax, noise, handicap, strip_hash));
    }
  });
  return block_reduce<Max>(best);
}

// Needs the bounds for this noise, and a clear scratch. It scores every token that could reach some score, and is
// over if one does. If none does, it lowers that score.
template <class Handicap>
DEVICE int race_in_strips(Strips strips, Key floor, const Noise& noise, Handicap handicap) {
  constexpr float kLikelyEnough = -2;  // the best token alone scores more in all but 1 race of 1,600

  const Softmax softmax{unordered(strips.top), row.inverse_temperature};
  float least = kLikelyEnough;
#pragma unroll 1
  for (int round = 0;; ++round) {
    for_own_bounds(strips, floor, softmax, [&](const Bounds& bounds, u32 first) {
      pick(bounds.at_least(least), [&](u32 i) { return first + i; });
    });
    const Picked picked = Picked::so_far();
    if (UNLIKELY(round == 0 && picked.count > kFewStrips)) {  // a flatter row, whose best score will be higher
      least = fmaxf(least, score_for_best(strips, floor, softmax, kFewStrips / 2));
    } else {
      const Key best = race_in_picked(picked, least, floor, softmax, noise, handicap);
      if ((best && value_of(best) >= least) || least == -INFINITY) return id_of(best);
      // Each step down of 2 brings in about seven times the tokens.
      least = fmaxf(best ? value_of(best) : -INFINITY, round < 6 ? least - 2 : -INFINITY);
    }
    __syncthreads();  // the count has been read
    if (threadIdx.x == 0) scratch.num_picked = 0;
    __syncthreads();
  }
}

// The same from any state of the scratch, over `row.kept`.
template <class Handicap>
DEVICE_CALL int race_in_wide_kept(Noise noise, Handicap handicap) {
  make_bounds(noise);
  reset_scratch();
  return race_in_strips(Strips::of(kAdjusted), row.kept.floor, noise, handicap);
}

template <class Handicap>
DEVICE int race_in_kept(Noise noise, Handicap handicap) {
  return row.kept.count ? race_in_list(row.softmax(), noise, handicap) : race_in_wide_kept(noise, handicap);
}

}  // namespace trt_sampler
