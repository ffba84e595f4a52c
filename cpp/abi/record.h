// The start of a slot's record. trt_sampler/features/header.py says what each field means.
//
// A record is the header, the parameters of each feature (features/), the lists that those point to, and the tokens.
#pragma once

#include "abi/fields.h"

namespace trt_sampler {

using Flags = u64;  // a bit for each feature

// Where a list lies: in bytes from the start of the record, or from address 0 for a row that has no record.
template <class T>
struct List {
  i64 at;
};

// An end id or a stop word. The tokens before its last one lie `prefix_at` ints into the record.
struct Stop {
  int last, reason, prefix_at, prefix_length;
};

struct FirstStops {
  Stop stops[kStopsInHeader];
};

struct Header {
  TRT_SAMPLER_FIELDS((Flags, flags) (int, finish) (int, length) (u64, seed) (List<int>, tokens) (int, sample)
                     (int, prompt_length) (int, max_length) (int, num_stops) (int, stops_at) (FirstStops, first_stops)
                     (int, lookback) (int, arrivals) (int, is_routed) (u32, epoch) (int, prefill_length)
                     (int, must_repeat) (int, draft_depth) (int, tokens_width) (float, draft_temperature));
};

}  // namespace trt_sampler
