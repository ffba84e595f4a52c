// Sorts the block's list of distinct keys, greatest first. The list is ready for all threads on return.
#pragma once

#include "memory.cuh"

namespace trt_sampler {

// Four threads a key count the keys ahead of it.
DEVICE void sort_short_list(int count) {
  const int index = threadIdx.x / 4;
  const Key key = index < count ? scratch.list[index] : 0;
  int place = 0;
  if (index < count) {
#pragma unroll 8
    for (int other = threadIdx.x % 4; other < count; other += 4) place += scratch.list[other] > key;
  }
  place += __shfl_xor_sync(kAllLanes, place, 1);
  place += __shfl_xor_sync(kAllLanes, place, 2);
  __syncthreads();  // all reads come before the first write
  if (index < count && threadIdx.x % 4 == 0) scratch.list[place] = key;
  __syncthreads();
}

// A counting sort into one bin a thread, and then each key counts those ahead of it in its bin.
DEVICE_CALL void sort_long_list(int count) {
  constexpr int kEach = kListCapacity / kThreads, kHalf = kThreads / 2;
  Key keys[kEach], greatest = 0, least_inverted = 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    keys[i] = threadIdx.x + i * kThreads < count ? scratch.list[threadIdx.x + i * kThreads] : 0;
    if (keys[i]) greatest = max(greatest, keys[i]), least_inverted = max(least_inverted, ~keys[i]);
  }
  scratch.bins[threadIdx.x] = 0;
  const float high = value_of(block_reduce<Max>(greatest));
  const Key least = ~block_reduce<Max>(least_inverted);
  const float per_value = __fdividef(kHalf - 1, high - value_of(least)),
              per_id = __fdividef(kHalf - 1, id_of(least) + 1);

  // Ties gather at the least value, so that value gets half of the bins, by id. A NaN converts to bin 0.
  int bins[kEach], places[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const bool is_least = keys[i] >> 32 == least >> 32;
    const float bin = is_least ? id_of(keys[i]) * per_id : (high - value_of(keys[i])) * per_value;
    bins[i] = is_least * kHalf + min(__float2int_rz(bin), kHalf - 1);
    if (keys[i]) places[i] = atomicAdd(&scratch.bins[bins[i]], 1);
  }
  __syncthreads();
  u32 total;
  const u32 size = scratch.bins[threadIdx.x], start = block_exclusive_sum(size, total);
  scratch.bins[threadIdx.x] = start | (start + size) << 16;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kEach; ++i)
    if (keys[i]) scratch.list[(scratch.bins[bins[i]] & 0xffff) + places[i]] = keys[i];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (!keys[i]) continue;
    const u32 bounds = scratch.bins[bins[i]];
    places[i] = bounds & 0xffff;
#pragma unroll 4
    for (u32 other = bounds & 0xffff; other < bounds >> 16; ++other) places[i] += scratch.list[other] > keys[i];
  }
  __syncthreads();  // all reads come before the first write
#pragma unroll
  for (int i = 0; i < kEach; ++i)
    if (keys[i]) scratch.list[places[i]] = keys[i];
  __syncthreads();
}

DEVICE void sort_list(int count) {
  if (count <= kThreads / 4) return sort_short_list(count);
  sort_long_list(count);
}

}  // namespace trt_sampler
