// Whether top-p keeps one token, without finding where it cuts. The sums are in floats, so a close call is left open.

enum Membership { kKept, kDropped, kTooClose };

constexpr float kDoubt = 0x1p-13f;  // above the error of a float sum of 2,048 terms a thread

// Top-p keeps a token if it and those behind it weigh more than 1 - p of the total.
DEVICE float excess(float behind, float total) { return behind - (total - parameters<TopP>().top_p * total); }
DEVICE bool surely_kept(float behind, float total) { return excess(behind, total) > total * kDoubt; }

// For a token with much of the row ahead of it. A small part of the row usually has enough weight behind it. Ties with
// higher ids count, so this starts from the end.
DEVICE_CALL Membership membership_from_behind(Key key, Key floor, float total) {
  constexpr int kRound = 4 * kFewStrips;
  const Softmax softmax = row().softmax();
  float behind = 0;
#pragma unroll 1
  for (int end = row().span.end_strip(), left = Picked::all().count; left > 0; end -= kRound, left -= kRound) {
    behind += sum_picked(Strips::of(kAdjusted), {u32(min(left, kRound)), u32(end)}, floor,
                         [&](const auto& vector, u32 first) {
                           return weight_of(vector.without(vector.reaching(key + 1, first)), softmax);
                         });
    if (surely_kept(behind, total)) return kKept;
  }
  return excess(behind, total) > -total * kDoubt ? kTooClose : kDropped;
}

// The weight of the chunks that have no token ahead of this one, by each warp for itself.
DEVICE float weight_of_chunks_behind(Key key, Softmax softmax, View view) {
  float sum = 0;
  for_summaries(
      [&](ChunkSummary chunk, u32 index) {
        if (make_key(chunk.top, index * kChunk) <= key) sum += weight_of(chunk, softmax);
      },
      view);
  return Sum::in_warp(sum);
}

template <View kView>
DEVICE Membership top_p_membership(Key key) {
  const u32 many_strips = kView == kPlain ? 4 * kFewStrips : kMaxPicked;  // an adjusted row is dear to read in full
  const Strips strips{kView, row().tops[kAdjusted]};
  const Softmax softmax = row().softmax();
  const Key floor = base_floor(softmax.top);
  const float total = from_mass(mass_from(floor)), target = parameters<TopP>().top_p * total;
  if (surely_kept(softmax.weight(value_of(key)), total)) return kKept;
  if (row().plan.sums_kept && surely_kept(weight_of_chunks_behind(key, softmax, kView), total)) return kKept;
  const Picked picked = pick_afresh(strips, key + 1);
  if (UNLIKELY(picked.count > many_strips)) return membership_from_behind(key, floor, total);
  const float ahead =
      sum_picked<true>(strips, picked, key + 1, [&](const auto& vector, u32) { return weight_of(vector, softmax); });
  return ahead <= target * (1 - kDoubt) ? kKept : ahead < target * (1 + kDoubt) ? kTooClose : kDropped;
}
