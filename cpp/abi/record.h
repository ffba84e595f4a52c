// The start of a slot's record. trt_sampler/features/header.py says what each field means.
//
// A record is the header, the parameters of each feature (features/), the lists that those point to, and the tokens.
#pragma once

#include "abi/fields.h"

namespace trt_sampler {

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
  // clang-format off
#define FIELDS(X)                                                                                                      \
  X(u32, flags) X(int, finish) X(int, length) X(int, sample) X(u64, seed) X(List<int>, tokens)                         \
  X(int, prompt_length) X(int, max_length) X(int, num_stops) X(int, stops_at) X(FirstStops, first_stops)               \
  X(int, lookback) X(int, arrivals) X(int, is_routed) X(u32, epoch) X(int, prefill_length)
  // clang-format on
  TRT_SAMPLER_FIELDS(FIELDS)
#undef FIELDS
};

}  // namespace trt_sampler
