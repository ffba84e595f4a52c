// Sort keys, fixed-point mass, and reductions over a warp.
#pragma once

#include <cfloat>
#include <climits>
#include <cmath>

#include "abi/launch.h"

#define DEVICE __device__ __forceinline__
#define LIKELY(condition) __builtin_expect(static_cast<bool>(condition), 1)
#define UNLIKELY(condition) __builtin_expect(static_cast<bool>(condition), 0)
// For rare paths. A call spills the registers that live across it, even where it is not taken, so the common paths
// make calls only where nothing lives: what must last is kept in shared memory. A call is also compiled for
// split warps, with more checks and registers, unless a barrier shows at every call site that they are whole.
#define DEVICE_CALL [[maybe_unused]] static __device__ __noinline__
// A call that ends its threads. Its caller holds nothing across it, and no code has to jump over it. A branch around
// one must be uniform(), or the compiler can leave a convergence barrier open: see tests/project/convergence.py.
#define DEVICE_EXIT [[noreturn]] DEVICE_CALL
// A call that many rows make. The compiler lays out calls by their mangled names, so one that is not static comes
// right after the kernel's own body: see kernels/fused.cuh.
#define DEVICE_NEAR inline __device__ __noinline__
// A loop over registers, which can be indexed only by constants, and a loop that the block's threads share.
#define FOR_UNROLLED(index, count) _Pragma("unroll") for (int index = 0; index < (count); ++index)
#define FOR_BLOCK(index, count) _Pragma("unroll 1") for (int index = threadIdx.x; index < (count); index += kThreads)

namespace trt_sampler {

// An instruction that all 16 warps run costs the row about 8 cycles, and a trip to L2 about 400. So on the common
// paths it is the count of instructions that sets the time, and what one warp can do is left to one warp.
constexpr int kThreads = 512;  // two blocks fit an SM, so one streams while the other selects
constexpr int kWarps = kThreads / 32;
constexpr int kVector = 8;    // tokens in a 16-byte load of 16-bit logits
constexpr int kChunk = 1024;  // tokens that a warp streams at once: four loads in flight a thread
constexpr u32 kAllLanes = ~0u;
constexpr float kLog2e = 1.44269504089f, kLn2 = 0.69314718056f;

DEVICE u32 lane() { return threadIdx.x % 32; }

// Read afresh each time: the compiler would otherwise keep `warp() == 0` for the whole kernel, in local memory.
DEVICE u32 thread() {
  u32 index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}
DEVICE u32 warp() { return thread() / 32; }

// These need all lanes. They prove to the compiler that a warp stays together, which spares it a check before
// each shuffle and vote that follows, and the spills of what it holds for the warp across a branch that calls.
DEVICE bool uniform(bool condition) { return __any_sync(kAllLanes, condition); }
DEVICE u32 whole_warp() { return __shfl_sync(kAllLanes, warp(), 0); }
DEVICE bool is_warp(u32 index) { return uniform(warp() == index); }

// Floats as unsigned ints in the same order. Adding 0 turns -0 into 0, and any NaN into the one above +inf.
DEVICE u32 ordered(float value) {
  const u32 bits = __float_as_uint(__fadd_rn(value, 0.f));
  return bits ^ (static_cast<int>(bits) >> 31 | 0x80000000u);
}
DEVICE float unordered(u32 bits) { return __uint_as_float(bits ^ (~(static_cast<int>(bits) >> 31) | 0x80000000u)); }
DEVICE float next_above(float value) { return __fadd_ru(value, FLT_TRUE_MIN); }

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

DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_log(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return __fmul_rn(x, kLn2);
}

// Integer sums do not depend on their order, so no launch shape or race of atomics can change a decision.
// The best token weighs 2^42, which leaves room for 2^20 of them.
using Mass = u64;
constexpr float kUnitMass = 0x1p42f;
DEVICE Mass to_mass(float weight) { return __float2ull_rn(weight * kUnitMass); }
DEVICE float from_mass(Mass mass) { return __ull2float_rn(mass) * (1 / kUnitMass); }
DEVICE Mass share_of(Mass total, double share) { return max(1ull, __double2ull_ru(share * __ull2double_rz(total))); }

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
  template <class Real>
  static DEVICE Real in_warp(Real x) {
#pragma unroll
    for (int distance = 16; distance; distance /= 2) x += __shfl_xor_sync(kAllLanes, x, distance);
    return x;
  }
};

// The shuffle itself says whether a lane has a neighbour that far back.
DEVICE u32 warp_inclusive_sum(u32 x) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2)
    asm volatile("{.reg .pred p; .reg .u32 t; shfl.sync.up.b32 t|p, %0, %1, 0, -1; @p add.u32 %0, %0, t;}"
                 : "+r"(x)
                 : "r"(distance));
  return x;
}

// In pieces that cannot overflow, whose shuffles overlap.
DEVICE u64 warp_inclusive_sum(u64 x) {
  constexpr u32 kPiece = (1u << 26) - 1;
  const u64 low = warp_inclusive_sum(static_cast<u32>(x) & kPiece),
            middle = warp_inclusive_sum(static_cast<u32>(x >> 26) & kPiece);
  return low + (middle << 26) + (static_cast<u64>(warp_inclusive_sum(static_cast<u32>(x >> 52))) << 52);
}

}  // namespace trt_sampler
