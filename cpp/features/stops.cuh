// Whether a token ends its sequence. Every record has this feature, so it has no flag, and the header holds its stops.

// Why this token would end the sequence, or 0, going by the stops from `first` on. End ids come before stop words.
DEVICE int finish_reason(int token, int first = 0, int stride = 1) {
#pragma unroll 1
  for (int index = first; index < row().header.num_stops; index += stride) {
    const Stop stop = stop_at(index);
    if (stop.last == token && is_due(stop)) return stop.reason;
  }
  return row().record && row().position + 1 >= row().header.max_length ? FinishReason::LENGTH : 0;
}

// Of two reasons the one with the lesser rank wins. No reason has the greatest.
DEVICE u32 rank_of(int reason) { return reason - 1u; }
DEVICE int reason_with(u32 rank) { return rank + 1; }

DEVICE int finish_reason_by_warp(int token) {
  return reason_with(__reduce_min_sync(kAllLanes, rank_of(finish_reason(token, lane(), 32))));
}
