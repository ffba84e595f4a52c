// Reading a slot's record: its lists, and its tokens with the drafts that lead to this node.
#pragma once

#include "row/block.cuh"

namespace trt_sampler {

DEVICE bool is_slot(const Launch& launch, int slot) { return slot >= 0 && slot < launch.table.num_slots; }
DEVICE int* record_of(const Launch& launch, int slot) { return launch.table.records + slot * launch.table.record_ints; }
DEVICE Header& header_of(const Launch& launch, int slot) { return *reinterpret_cast<Header*>(record_of(launch, slot)); }

template <class T>
DEVICE T* items(List<T> list, const int* record = row().record) {
  return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(record) + list.at);
}

DEVICE int token_at(int position) {
  const int committed = row().header.length;
  return !kServesDrafts || position < committed ? __ldg(items(row().header.tokens) + position)
                                                : row().path[position - committed];
}

// Whether the tokens up to this row's position end with these, which may not begin before position `from`.
DEVICE bool ends_with(const int* tokens, int count, int from) {
  const int start = row().position - count;
  if (start < from) return false;
#pragma unroll 1
  for (int i = count - 1; i >= 0; --i)
    if (token_at(start + i) != __ldg(tokens + i)) return false;
  return true;
}

DEVICE Stop stop_at(int index) {
  if (index < kStopsInHeader) return row().header.first_stops.stops[index];
  const int* stop = row().record + row().header.stops_at + 4 * index;
  return {__ldg(stop), __ldg(stop + 1), __ldg(stop + 2), __ldg(stop + 3)};
}

// Whether its last token would complete the stop here. A stop lies wholly in the output.
DEVICE bool is_due(const Stop& stop) {
  return ends_with(row().record + stop.prefix_at, stop.prefix_length, row().header.prompt_length);
}

}  // namespace trt_sampler
