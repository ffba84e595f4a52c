// The noise behind every draw. trt_sampler/ops/reference/noise.py is its specification.
//
// The least of a strip's 32 exponentials is Exp / 32, at a uniform place, and the others exceed it by fresh
// ones. So one hash bounds every score in a strip, and most strips never need a second.
#pragma once

#include "primitives.cuh"

namespace trt_sampler {

struct Noise {
  u64 seed;
  u32 position, sample, purpose;

  DEVICE int kind() const { return purpose & 0xff; }  // a Purpose; the bits above it hold a depth

  // Philox4x32-10. Only two words of the result are ever used.
  DEVICE uint2 hash(u32 index) const {
    uint4 c{index, position, sample, purpose};
    u32 key_low = seed, key_high = seed >> 32;
#pragma unroll
    for (int round = 0; round < 10; ++round, key_low += 0x9E3779B9u, key_high += 0xBB67AE85u) {
      const u64 first = 0xD2511F53ull * c.x, second = 0xCD9E8D57ull * c.z;
      c = {static_cast<u32>(second >> 32) ^ c.y ^ key_low, static_cast<u32>(second),
           static_cast<u32>(first >> 32) ^ c.w ^ key_high, static_cast<u32>(first)};
    }
    return {c.x, c.y};
  }

  static DEVICE float uniform(u32 bits) { return (bits + 0.5f) * 0x1p-32f; }

  // Each half works from the end of the interval that fp32 resolves, so E is never 0 or infinite.
  static DEVICE float exponential(u32 bits) {
    const float small = -log1pf(-uniform(bits & 0x7fffffffu)), large = -__logf(uniform(~bits));
    return bits >> 31 ? large : small;
  }

  // -log E of a token.
  DEVICE float gumbel(int id) const {
    const uint2 strip = hash(id / kStrip);
    const float fresh = exponential(hash(id | 1u << 31).x);
    return -__logf(exponential(strip.x) / kStrip + (strip.y % kStrip == id % kStrip ? 0.f : fresh));
  }

  // An upper bound on -log E over a strip, in sixths of a bit. It uses E >= u, and rounds up past any error.
  static constexpr float kLiftUnit = kLn2 / 6;
  DEVICE u8 lift(int strip) const { return static_cast<int>(6 * (37 - __log2f(hash(strip).x + 0.5f)) + 1.01f); }
};

}  // namespace trt_sampler
