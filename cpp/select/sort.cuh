// Sorts the block's list of distinct keys, greatest first. The list is ready for all threads on return.
// Each sort returns the count, so that no caller has to hold it across the call.

// Four threads a key count the keys ahead of it.
DEVICE int sort_short_list(u32 count) {
  const u32 index = threadIdx.x / 4;
  const bool warp_works = __any_sync(kAllLanes, index < count);
  Key key = 0;
  int place = 0;
  if (warp_works) {
    if (index < count) key = scratch().list[index];
#pragma unroll 1
    for (u32 start = 0; start < count; start += 32) {
      const u32 first = start + threadIdx.x % 4;
#pragma unroll
      for (u32 i = 0; i < 32; i += 4) {
        const Key other = scratch().list[first + i];  // past the count it is stale, and harmless to read
        if ((first + i < count) & (other > key)) ++place;
      }
    }
    place += __shfl_xor_sync(kAllLanes, place, 1);
    place += __shfl_xor_sync(kAllLanes, place, 2);
  }
  __syncthreads();  // all reads come before the first write
  if (index < count && threadIdx.x % 4 == 0) scratch().list[place] = key;
  __syncthreads();
  return count;
}

// A value in the same order as the keys. Equal bf16 logits, which come by the hundred, are spread out by their ids.
DEVICE u32 spread_value(Key key, int id_shift) {
  const u32 value = key >> 32, low = value & 0xffff, id = min(static_cast<u32>(id_of(key)) >> id_shift, 0x7fffu);
  const bool negative = value < 0x80000000u, on_grid = low == (negative ? 0xffff : 0);
  return (value & 0xffff0000u) | (on_grid == negative ? 0x8000 : 0) | (on_grid ? 0x7fff - id : low >> 1);
}

// A bitonic sort, which takes the same time whatever the keys.
DEVICE_CALL int sort_by_network(u32 count) {
  const u32 size = 2u << 31 - __clz(count - 1);
#pragma unroll 1
  for (u32 index = count + threadIdx.x; index < size; index += kThreads) scratch().list[index] = 0;
  __syncthreads();
#pragma unroll 1
  for (u32 run = 2; run <= size; run *= 2) {
#pragma unroll 1
    for (u32 distance = run / 2; distance; distance /= 2) {
#pragma unroll
      for (u32 first = 0; first < kListCapacity / 2; first += kThreads) {
        const u32 pair = first + threadIdx.x, low = 2 * pair - (pair & (distance - 1));
        if (low >= size) break;
        const Key a = scratch().list[low], b = scratch().list[low + distance];
        if ((a < b) == !(low & run)) scratch().list[low] = b, scratch().list[low + distance] = a;
      }
      __syncthreads();
    }
  }
  return count;
}

// A counting sort by value, and then each key counts those ahead of it in its bin.
DEVICE_CALL int sort_long_list(u32 count) {
  constexpr int kEach = kListCapacity / kThreads;
  constexpr u32 kCrowd = 96;  // counting in a fuller bin takes longer than the network
  const int id_shift = max(27 - __clz(row().num_chunks - 1), 0);  // leaves 15 bits
  Key keys[kEach] = {};
  u32 bins[kEach] = {}, places[kEach] = {}, high = 0, low_inverted = 0;
  const auto for_own = [&](auto visit) {
    FOR_UNROLLED (i, kEach)
      if (threadIdx.x + i * kThreads < count) visit(i);
  };
  for_own([&](int i) {
    keys[i] = scratch().list[threadIdx.x + i * kThreads];
    bins[i] = spread_value(keys[i], id_shift);
    high = max(high, bins[i]), low_inverted = max(low_inverted, ~bins[i]);
  });
  high = block_reduce<Max>(high);
  reinterpret_cast<uint2*>(scratch().bins)[threadIdx.x] = {};
  const u32 low = ~block_reduce<Max>(low_inverted);

  // Logits crowd towards the least, which the square evens out. Within an octave or two their bits are even enough.
  const bool by_bits = high - low < 1 << 24;
  const auto depth = [&](u32 value) {
    return by_bits ? static_cast<float>(high - value) : unordered(high) - unordered(value);
  };
  const float scale = __fdividef(1, depth(low));
  for_own([&](int i) {
    const float fraction = depth(bins[i]) * scale;  // a NaN converts to bin 0
    bins[i] = min(__float2uint_rz((by_bits ? fraction : fraction * fraction) * (kBins - 1)), kBins - 1);
    places[i] = atomicAdd(&scratch().bins[bins[i]], 1);
  });
  if (__syncthreads_or(max(max(places[0], places[1]), max(places[2], places[3])) >= kCrowd))
    return sort_by_network(count);
  uint2& sizes = reinterpret_cast<uint2*>(scratch().bins)[threadIdx.x];
  u32 total;
  const u32 start = block_exclusive_sum(sizes.x + sizes.y, total), middle = start + sizes.x;
  sizes = {start | middle << 16, middle | (middle + sizes.y) << 16};
  __syncthreads();
  for_own([&](int i) {
    bins[i] = scratch().bins[bins[i]];
    scratch().list[(bins[i] & 0xffff) + places[i]] = keys[i];
  });
  __syncthreads();
  for_own([&](int i) {
    places[i] = bins[i] & 0xffff;
#pragma unroll 1
    for (u32 other = places[i]; other < bins[i] >> 16; ++other) places[i] += scratch().list[other] > keys[i];
  });
  __syncthreads();  // all reads come before the first write
  for_own([&](int i) { scratch().list[places[i]] = keys[i]; });
  __syncthreads();
  return count;
}

DEVICE int sort_list(int count) { return count > kShortList ? sort_long_list(count) : sort_short_list(count); }

// Keeps the fewest of the sorted list's first `count` keys whose mass reaches target_for(the mass of all of them). By
// the whole block or, for a short list, by one warp. `kept` has the result after the next barrier.
template <bool kOneWarp, class TargetFor>
DEVICE void cut_list(Kept& kept, u32 count, int sorted, Softmax softmax, TargetFor target_for) {
  constexpr int kEach = kListCapacity / kThreads;
  static_assert(kShortList == 32 * kEach);
  const u32 first = kEach * (kOneWarp ? lane() : threadIdx.x);
  float values[kEach];  // past the count they are stale; reading them anyway keeps the four free of branches
  FOR_UNROLLED (i, kEach) values[i] = value_of(scratch().list[first + i]);
  Mass through[kEach], mine = 0, ahead, listed;
  FOR_UNROLLED (i, kEach) through[i] = mine += softmax.mass(first + i < count ? values[i] : -INFINITY);
  if constexpr (kOneWarp) {
    ahead = warp_inclusive_sum(mine) - mine;
    listed = __shfl_sync(kAllLanes, ahead + mine, 31);
  } else {
    ahead = block_exclusive_sum(mine, listed);
  }
  const Mass target = target_for(listed);
  if (listed < target ? first != 0 : ahead >= target || ahead + mine < target) return;  // all threads but one
  if (listed >= target) {
#pragma unroll
    for (int i = kEach - 1; i >= 0; --i)
      if (ahead + through[i] >= target) count = first + i + 1, listed = ahead + through[i];
  }
  kept = {count ? scratch().list[count - 1] : ~0ull, listed, static_cast<int>(count), sorted};
}
