// Until the sequence is long enough, bans what would end it: the record's stops, and a list of ids. If it `yields`,
// it is lifted where it alone leaves nothing to draw: see finish/finish.cuh.

struct MinTokens {
  TRT_SAMPLER_FIELDS((List<int>, early_ids) (int, num_early_ids) (int, min_length) (int, yields));

  DEVICE Use settle(int) const { return num_early_ids > 0 ? kOn : kOff; }
  DEVICE bool has_expired(int position) const { return position >= min_length; }

  DEVICE void mark(const Touch& touch) const {
    FOR_BLOCK (index, row().header.num_stops) {
      const Stop stop = stop_at(index);
      if (is_due(stop)) touch(stop.last, kBanned);
    }
    touch.each(items(early_ids), num_early_ids, kBanned);
  }
};
TRT_SAMPLER_FEATURE(MinTokens, "min_tokens", kBan | Trait::kExpires | Trait::kFromTensors);
