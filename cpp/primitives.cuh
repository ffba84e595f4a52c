// Sort keys, fixed-point mass, and reductions over a warp or the block.
#pragma once

#include <cfloat>
#include <climits>
#include <cmath>

#include "layout.h"

#define DEVICE __device__ __forceinline__
// For code with several callers or few: one copy keeps the common path small and its registers free.
#define DEVICE_CALL [[maybe_unused]] static __device__ __noinline__

namespace trt_sampler {

constexpr int kThreads = 512;  // two blocks fit an SM, so one streams while the other selects
constexpr int kWarps = kThreads / 32;
constexpr int kVector = 8;    // tokens in a 16-byte load of 16-bit logits
constexpr int kStrip = 32;    // tokens that share a bound and a hash; part of the noise layout
constexpr int kChunk = 1024;  // tokens that a warp streams at once: four loads in flight a thread
constexpr u32 kAllLanes = ~0u;
constexpr float kLog2e = 1.44269504089f, kLn2 = 0.69314718056f;

DEVICE int lane() { return threadIdx.x % 32; }
DEVICE int warp() { return threadIdx.x / 32; }

// Floats as unsigned ints in the same order. Adding 0 turns -0 into 0, and any NaN into the one above +inf.
DEVICE u32 ordered(float value) {
  const u32 bits = __float_as_uint(__fadd_rn(value, 0.f));
  return bits ^ (static_cast<int>(bits) >> 31 | 0x80000000u);
}
DEVICE float unordered(u32 bits) { return __uint_as_float(bits ^ (~(static_cast<int>(bits) >> 31) | 0x80000000u)); }

constexpr u32 kOrderedInfinity = 0xff800000u, kOrderedLowest = 0x00800000u;  // of +inf and -FLT_MAX

// A token's place in the order (value descending, id ascending): a greater key comes first. 0 is no token.
// Every filter comes down to a floor: the tokens with key >= floor.
using Key = u64;
DEVICE Key make_key(u32 ordered_value, int id) { return static_cast<Key>(ordered_value) << 32 | ~static_cast<u32>(id); }
DEVICE Key make_key(float value, int id) { return make_key(ordered(value), id); }
DEVICE float value_of(Key key) { return unordered(key >> 32); }
DEVICE int id_of(Key key) { return ~static_cast<u32>(key); }
DEVICE Key floor_at(u32 ordered_value) { return static_cast<Key>(ordered_value) << 32; }
constexpr Key kAnyFinite = static_cast<Key>(kOrderedLowest) << 32;

DEVICE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Integer sums do not depend on their order, so no launch shape or race of atomics can change a decision.
// The best token weighs 2^42, which leaves room for 2^20 of them.
using Mass = u64;
constexpr float kUnitMass = 0x1p42f;
DEVICE Mass to_mass(float weight) { return __float2ull_rn(weight * kUnitMass); }
DEVICE float from_mass(Mass mass) { return __ull2float_rn(mass) * (1 / kUnitMass); }

struct Max {
  static DEVICE u32 in_warp(u32 x) { return __reduce_max_sync(kAllLanes, x); }
  static DEVICE u64 in_warp(u64 x) {
    const u32 high = in_warp(static_cast<u32>(x >> 32));
    return static_cast<u64>(high) << 32 | in_warp(x >> 32 == high ? static_cast<u32>(x) : 0u);
  }
};

struct Sum {
  static DEVICE u32 in_warp(u32 x) { return __reduce_add_sync(kAllLanes, x); }
  static DEVICE u64 in_warp(u64 x) {
    constexpr u32 kPiece = (1u << 22) - 1;  // 32 such pieces cannot overflow
    const u64 low = in_warp(static_cast<u32>(x) & kPiece), middle = in_warp(static_cast<u32>(x >> 22) & kPiece);
    return low + (middle << 22) + (static_cast<u64>(in_warp(static_cast<u32>(x >> 44))) << 44);
  }
  static DEVICE float in_warp(float x) {
#pragma unroll
    for (int distance = 16; distance; distance /= 2) x += __shfl_xor_sync(kAllLanes, x, distance);
    return x;
  }
};

[[maybe_unused]] static __shared__ u64 warp_results[kWarps];

// Every thread calls it and gets the result. 0 must be the operation's neutral value.
template <class Op, class T>
DEVICE T block_reduce(T x) {
  T* results = reinterpret_cast<T*>(warp_results);
  x = Op::in_warp(x);
  if (lane() == 0) results[warp()] = x;
  __syncthreads();
  x = lane() < kWarps ? results[lane()] : T{};
  __syncthreads();  // the next reduction overwrites the results
  return Op::in_warp(x);
}

template <class T>
DEVICE T warp_inclusive_sum(T x) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const T other = __shfl_up_sync(kAllLanes, x, distance);
    if (lane() >= distance) x += other;
  }
  return x;
}

// The sum over the threads before this one, and over all.
template <class T>
DEVICE T block_exclusive_sum(T x, T& total) {
  T* results = reinterpret_cast<T*>(warp_results);
  const T inclusive = warp_inclusive_sum(x);
  if (lane() == 31) results[warp()] = inclusive;
  __syncthreads();
  const T of_warp = lane() < kWarps ? results[lane()] : T{};
  __syncthreads();  // the next reduction overwrites the results
  total = Sum::in_warp(of_warp);
  return Sum::in_warp(lane() < warp() ? of_warp : T{}) + inclusive - x;
}

}  // namespace trt_sampler
