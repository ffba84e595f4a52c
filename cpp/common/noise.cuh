// The noise behind every draw. trt_sampler/backends/reference/noise.py is its specification.
//
// The least of a strip's 32 exponentials is Exp / 32, at a uniform place, and the others exceed it by fresh
// ones. So one hash bounds every score in a strip, and most strips never need a second.
#pragma once

#include "common/primitives.cuh"

namespace trt_sampler {

struct Noise {
  u64 seed;
  u32 position, sample, purpose;  // a Purpose, with a depth above its low byte

  // Philox4x32-10. Only two numbers of the result are ever used.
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

  // A coin that shows true with this chance. In double, its uniform number is never 0 or 1.
  DEVICE bool passes(float chance) const { return (hash(0).x + 0.5) * 0x1p-32 < chance; }

  // -log(1 - u). Each branch works from the end of the interval that fp32 resolves, so E is never 0 or infinite.
  static DEVICE float exponential(u32 bits) {
    const float u = uniform(bits);
    float series = 1.f / 7;  // below 1/8, seven terms reach fp32's precision
#pragma unroll
    for (int term = 6; term; --term) series = fmaf(series, u, 1.f / term);
    return bits >> 29 ? -fast_log(uniform(~bits)) : __fmul_rn(series, u);
  }

  // -log E of a token, given the hash of its strip.
  DEVICE float gumbel(u32 id, uint2 strip) const {
    const float fresh = exponential(hash(id | 1u << 31).x);
    return -fast_log(fmaf(exponential(strip.x), 1.f / kStrip, (strip.y ^ id) % kStrip ? fresh : 0.f));
  }

  // An upper bound on -log E over a strip. It uses E >= u, with a margin that covers all rounding.
  static DEVICE float lift(uint2 strip) { return 0.01f - fast_log(uniform(strip.x) / kStrip); }
};

}  // namespace trt_sampler
