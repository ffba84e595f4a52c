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
DEVICE Key score_of(float value, int id, Softmax softmax, const Noise& noise, Handicap handicap) {
  const float score = softmax.scaled(value) + handicap(value, id) + noise.gumbel(id);
  return score > -INFINITY ? make_key(score, id) : 0;
}

// Each race returns the winner's id, or -1 if there is none.
template <class Handicap>
DEVICE int race_in_list(int count, Softmax softmax, const Noise& noise, Handicap handicap) {
  Key best = 0;
  for (int index = threadIdx.x; index < count; index += kThreads)
    best = max(best, score_of(value_of(scratch.list[index]), id_of(scratch.list[index]), softmax, noise, handicap));
  return id_of(block_reduce<Max>(best));
}

// For a race whose noise the stream did not foresee.
DEVICE_CALL void make_lifts(Noise noise) {
  for (int strip = row.span.first_strip() + threadIdx.x; strip < row.span.end_strip(); strip += kThreads)
    row.tables.lifts[strip] = noise.lift(strip);
  __syncthreads();  // all have compared the old purpose
  if (threadIdx.x == 0) row.lifts_purpose = noise.kind();
}

// May use the list.
template <class Handicap>
DEVICE_CALL int race_in_strips(Strips strips, Key floor, Softmax softmax, Noise noise, Handicap handicap) {
  if (row.lifts_purpose != noise.kind()) make_lifts(noise);
  const u16* table = strips.table();
  const u8* lifts = row.tables.lifts;
  const bool exact = strips.exact();
  // A bound as a key, with the strip for its id; 0 if the strip holds no kept token.
  const auto bound_of = [&](int strip) -> Key {
    const Key ceiling = Strips::ceiling(table[strip], strip, exact, strips.top);
    return ceiling < floor ? 0 : make_key(softmax.scaled(value_of(ceiling)) + lifts[strip] * Noise::kLiftUnit, strip);
  };
  const auto best_in = [&](int strip) {  // by the whole warp
    const int id = strip * kStrip + lane();
    const float value = value_at(kAdjusted, id);
    const Key score = score_of(value, id, softmax, noise, handicap);
    return Max::in_warp(make_key(value, id) >= floor ? score : 0);
  };

  Key mine = 0;
  for_own_strips([&](int strip) { mine = max(mine, bound_of(strip)); });
  const Key scored = Max::in_warp(mine);
  Key best = block_reduce<Max>(scored ? best_in(id_of(scored)) : 0);
  if (!best) {  // the bounds say little about this floor; if few tokens reach it, a list is quicker
    const int count = list_reaching(strips, floor);
    if (count <= kListCapacity) return race_in_list(count, softmax, noise, handicap);
  }

  const auto may_win = [&](Key bound) { return bound && bound >> 32 >= best >> 32; };
  const Picked picked =
      Picked::where([&](int strip) { return may_win(mine) && strip != id_of(scored) && may_win(bound_of(strip)); });
  if (!picked.count) return id_of(best);
  for (int first = warp(); first < picked.count; first += kThreads) {
    const int index = first + lane() * kWarps;
    Key bound = index < picked.count ? bound_of(picked[index]) : 0;
    for (Key next; may_win(next = Max::in_warp(bound));) {
      best = max(best, best_in(id_of(next)));
      if (bound == next) bound = 0;
    }
  }
  return id_of(block_reduce<Max>(best));
}

template <class Handicap>
DEVICE int race(Strips strips, const Kept& kept, Softmax softmax, const Noise& noise, Handicap handicap) {
  if (kept.count) return race_in_list(kept.count, softmax, noise, handicap);
  return race_in_strips(strips, kept.floor, softmax, noise, handicap);
}

// Top-p without finding its floor. The winner among more tokens than are kept is the true winner if it is kept
// itself; if not, every kept token is ahead of it. Returns -1 where that is too close to call, or takes too long.
DEVICE_CALL int race_for_nucleus(Strips strips, Key floor, Softmax softmax) {
  constexpr int kMaxRounds = 4;       // about 1 + ln(1 / p) are needed
  constexpr float kDoubt = 0x1p-13f;  // above the error of a float sum of 2,048 terms a thread
  const float target = from_mass(top_p_target(mass_after_min_p(strips, floor, softmax)));
  for (int round = 0; round < kMaxRounds; ++round) {
    const int token = race_in_strips(strips, floor, softmax, row.noise, NoHandicap{});
    if (token < 0) break;
    floor = make_key(value_at(kAdjusted, token), token) + 1;
    const float ahead = sum_reaching<float>(strips, floor, [&](float value, int) { return softmax.weight(value); });
    if (ahead <= target * (1 - kDoubt)) return token;
    if (ahead < target * (1 + kDoubt)) break;
  }
  return -1;
}

// The plain draw. `kept` is complete afterwards only for `row.needs_kept`.
DEVICE int draw(Strips strips, Softmax softmax, Kept& kept) {
  if (row.greedy) {
    kept = {best_token(strips.top), to_mass(1)};
    return id_of(kept.floor);
  }
  if (!row.header.top_k && !row.needs_kept) {
    const Key floor = min_p_floor(softmax.top);
    if (!(row.header.top_p < 1)) return race_in_strips(strips, floor, softmax, row.noise, NoHandicap{});
    const int token = race_for_nucleus(strips, floor, softmax);
    if (token >= 0) return token;
  }
  kept = find_kept(strips, softmax);
  return race(strips, kept, softmax, row.noise, NoHandicap{});
}

}  // namespace trt_sampler
