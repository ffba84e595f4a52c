// Reading a slot's record: its lists, and its tokens with the drafts that lead to this node.

constexpr int kBatch = 4;  // independent loads in flight a thread

DEVICE bool is_slot(const Launch& launch, int slot) { return slot >= 0 && slot < launch.table.num_slots; }
DEVICE int* record_of(const Launch& launch, int slot) { return launch.table.records + slot * launch.table.record_ints; }
DEVICE Header& header_of(const Launch& launch, int slot) { return *reinterpret_cast<Header*>(record_of(launch, slot)); }

template <class T>
DEVICE T* items(List<T> list, const int* record = row().record) {
  return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(record) + list.at);
}

DEVICE bool has_bit(const u32* bitmask, u32 index) { return __ldg(bitmask + index / 32) >> index % 32 & 1; }

DEVICE int committed_token(int position) { return __ldg(items(row().header.tokens) + position); }

DEVICE int token_at(int position) {
  const int committed = row().header.length;
  return position < committed ? committed_token(position) : row().path[position - committed];
}

// Whether the tokens end with these, which may not begin before position `from`. It compares only the last `most`.
DEVICE bool ends_with(const int* tokens, int count, int from, int most = INT_MAX) {
  const int start = row().position - count, last = count - min(count, most);
  if (start < from) return false;
#pragma unroll 1
  for (; count > last && start + count > row().header.length; --count)
    if (row().path[start + count - 1 - row().header.length] != __ldg(tokens + count - 1)) return false;
#pragma unroll 1
  for (int i = count - 1; i >= last; i -= kBatch) {
    bool differs = false;
    FOR_UNROLLED (j, kBatch) differs |= committed_token(start + max(i - j, 0)) != __ldg(tokens + max(i - j, 0));
    if (differs) return false;
  }
  return true;
}

// By a warp: how many ids before these two addresses are equal, up to `most`. The first `known` are.
DEVICE_CALL int common_suffix(const int* one, const int* other, int known, int most) {
  constexpr int kEach = 16;
  one -= 1 + lane(), other -= 1 + lane();
#pragma unroll 1
  for (int rounds = 0; known < most; known += 32, ++rounds) {
#pragma unroll 1
    for (; rounds == 1 && known + 32 * kEach < most; known += 32 * kEach) {  // most end within the first round
      int differences = 0;
      FOR_UNROLLED (i, kEach) differences |= __ldg(one - known - 32 * i) ^ __ldg(other - known - 32 * i);
      if (uniform(differences)) break;
    }
    const bool stops = known + int(lane()) >= most || __ldg(one - known) != __ldg(other - known);
    if (const u32 lanes = __ballot_sync(kAllLanes, stops)) return known + __ffs(lanes) - 1;
  }
  return most;
}

// ends_with() for each lane of a warp, which compares the long ones together. A lane that has none gives a count of -1.
DEVICE bool ends_with_in_warp(const int* tokens, int count, int from) {
  const int compared = row().depth + 2 * kBatch;
  bool does = count >= 0 && ends_with(tokens, count, from, compared);
#pragma unroll 1
  for (u32 lanes = __ballot_sync(kAllLanes, does && count > compared); lanes; lanes &= lanes - 1) {
    const int first = __ffs(lanes) - 1, most = __shfl_sync(kAllLanes, count, first);
    const auto* end =
        reinterpret_cast<const int*>(__shfl_sync(kAllLanes, reinterpret_cast<u64>(tokens + count), first));
    if (common_suffix(end, items(row().header.tokens) + row().position, compared, most) < most && lane() == first)
      does = false;
  }
  return does;
}

// The index of the first of these ascending ids that is `id` or more.
DEVICE int lower_bound(const int* ids, int count, int id) {
  int first = 0;
#pragma unroll 1
  for (int end = count; first < end;) {
    const int middle = (first + end) / 2;
    __ldg(ids + middle) < id ? first = middle + 1 : end = middle;
  }
  return first;
}

DEVICE Stop stop_at(int index) {
  if (index < kStopsInHeader) return row().header.first_stops.stops[index];
  const int* stop = row().record + row().header.stops_at + 4 * index;
  return {__ldg(stop), __ldg(stop + 1), __ldg(stop + 2), __ldg(stop + 3)};
}

DEVICE_CALL bool output_ends_with(int prefix_at, int count) {
  return ends_with(row().record + prefix_at, count, row().header.prompt_length);
}

// Whether its last token would complete the stop here. A stop lies wholly in the output.
DEVICE bool is_due(const Stop& stop) {
  return !stop.prefix_length || output_ends_with(stop.prefix_at, stop.prefix_length);
}
