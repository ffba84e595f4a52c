// Loading logits, raw or adjusted, by eights or one at a time. Ids outside the span read as -inf.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "memory.cuh"

namespace trt_sampler {

DEVICE int bytes_of(int dtype) { return dtype == kFloat32 ? 4 : 2; }

// Eight logits as they lie in memory.
template <class T>
struct Vector {
  static constexpr int kWords = kVector * sizeof(T) / 4;
  static constexpr bool kIsFloat = std::is_same_v<T, float>, kIsHalf = std::is_same_v<T, __half>;
  static constexpr u32 kMinusInfinity = kIsFloat ? 0xff800000u : kIsHalf ? 0xfc00u : 0xff80u;
  using Bits = std::conditional_t<kIsFloat, u32, u16>;
  using Pair = std::conditional_t<kIsHalf, __half2, __nv_bfloat162>;

  u32 words[kWords];

  static DEVICE Vector load_aligned(const T* address) {
    Vector vector;
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      const uint4 part = __ldg(reinterpret_cast<const uint4*>(address) + i / 4);
      vector.words[i] = part.x, vector.words[i + 1] = part.y, vector.words[i + 2] = part.z,
      vector.words[i + 3] = part.w;
    }
    return vector;
  }

  static DEVICE Vector load(const T* logits, int first, Span span) {
    const bool aligned = reinterpret_cast<uintptr_t>(logits) % 16 == 0;
    if (aligned && first >= span.begin && first + kVector <= span.end) return load_aligned(logits + first);
    Vector vector{};
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      const u32 bits =
          span.holds(first + i) ? __ldg(reinterpret_cast<const Bits*>(logits) + first + i) : kMinusInfinity;
      vector.words[kIsFloat ? i : i / 2] |= kIsFloat ? bits : bits << i % 2 * 16;
    }
    return vector;
  }

  DEVICE float operator[](int i) const {
    if constexpr (kIsFloat) return __uint_as_float(words[i]);
    if constexpr (kIsHalf) return __half2float(__ushort_as_half(words[i / 2] >> i % 2 * 16));
    return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
  }

  // The greatest of the eight, or NaN.
  DEVICE float top() const {
    if constexpr (kIsFloat) {
      float top = (*this)[0];
#pragma unroll
      for (int i = 1; i < kVector; ++i) top = max_or_nan(top, (*this)[i]);
      return top;
    } else {
      const Pair* pairs = reinterpret_cast<const Pair*>(words);
      const Pair both = __hmax2_nan(__hmax2_nan(pairs[0], pairs[1]), __hmax2_nan(pairs[2], pairs[3]));
      return static_cast<float>(__hmax_nan(both.x, both.y));
    }
  }

  // With -inf for each logit whose bit is set in the low byte.
  DEVICE Vector without(u32 dropped) const {
    Vector kept;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kIsFloat) {
        kept.words[i] = dropped >> i & 1 ? kMinusInfinity : words[i];
      } else {  // the product moves four bits to the bytes' signs, and prmt spreads each over a half
        u32 mask;
        asm("prmt.b32 %0, %1, 0, %2;"
            : "=r"(mask)
            : "r"((dropped >> i / 2 * 4 & 15) * 0x10204080u), "r"(i % 2 ? 0xbbaa : 0x9988));
        kept.words[i] = (words[i] & ~mask) | (kMinusInfinity * 0x10001u & mask);
      }
    }
    return kept;
  }

  // A copy that the compiler cannot see through, or it would keep 32 unpacked logits between passes, and spill.
  DEVICE Vector opaque() const {
    Vector copy = *this;
#pragma unroll
    for (int i = 0; i < kWords; ++i) asm volatile("" : "+r"(copy.words[i]));
    return copy;
  }

  DEVICE Vector<float> widened() const {
    Vector<float> wide;
#pragma unroll
    for (int i = 0; i < kVector; ++i) wide.set(i, (*this)[i]);
    return wide;
  }

  DEVICE void set(int i, float value) { words[i] = __float_as_uint(value); }
};

using Floats = Vector<float>;

DEVICE Floats load_floats(const char* logits, int dtype, int first, Span span) {
  if (dtype == kBfloat16)
    return Vector<__nv_bfloat16>::load(reinterpret_cast<const __nv_bfloat16*>(logits), first, span).widened();
  if (dtype == kFloat16) return Vector<__half>::load(reinterpret_cast<const __half*>(logits), first, span).widened();
  return Floats::load(reinterpret_cast<const float*>(logits), first, span);
}

DEVICE float load_float(const char* logits, int dtype, int id) {
  if (dtype == kFloat32) return __ldg(reinterpret_cast<const float*>(logits) + id);
  const u16 bits = __ldg(reinterpret_cast<const u16*>(logits) + id);
  return dtype == kBfloat16 ? __uint_as_float(bits << 16) : __half2float(__ushort_as_half(bits));
}

// The edits lie in id order within each four strips, so a token's index follows from the bits before its own.
DEVICE int edit_index(int id) {
  const uint4 bits = reinterpret_cast<const uint4*>(row.tables.edited)[id / 128];
  const u64 low = static_cast<u64>(bits.y) << 32 | bits.x, high = static_cast<u64>(bits.w) << 32 | bits.z;
  const bool in_high = id & 64;
  const int before = __popcll((in_high ? high : low) & ((1ull << id % 64) - 1)) + (in_high ? __popcll(low) : 0);
  return row.tables.first_edit[id / 128] + before;
}

DEVICE float as_logprob(float logit) { return logit - row.shift_top - row.shift_log; }

// The adjustments that touch every token: a processor's row, a beam's shift and the embedding bias.
DEVICE float dense_value(int id) {
  float value = row.processed ? __ldg(row.processed + id) : load_float(row.logits, row.dtype, id);
  if (row.shifted) value = as_logprob(value);
  return row.embedding_bias ? value + __ldg(row.embedding_bias + id) : value;
}

DEVICE Floats dense_values(Floats values, int first) {
  if (row.processed) values = Floats::load(row.processed, first, row.span);
  if (row.shifted) {
#pragma unroll
    for (int i = 0; i < kVector; ++i) values.set(i, as_logprob(values[i]));
  }
  if (row.embedding_bias) {
    const Floats bias = Floats::load(row.embedding_bias, first, row.span);
#pragma unroll
    for (int i = 0; i < kVector; ++i) values.set(i, values[i] + bias[i]);
  }
  return values;
}

DEVICE bool has_dense_adjustments() { return row.processed || row.shifted || row.embedding_bias; }

// Bit i says whether the masks allow token 32 * strip + i.
DEVICE u32 allowed_bits(int strip) {
  if (strip >= row.span.end_strip()) return 0;
  return (row.bitmask ? __ldg(row.bitmask + strip) : ~0u) & (row.allowed ? __ldg(row.allowed + strip) : ~0u);
}

DEVICE bool is_allowed(int id) { return allowed_bits(id / kStrip) >> id % kStrip & 1; }

DEVICE_CALL Floats adjusted_values(Floats values, int first) {
  if (has_dense_adjustments()) values = dense_values(values, first);
  if (row.bitmask || row.allowed) values = values.without(~allowed_bits(first / kStrip) >> first % kStrip);
  const u32 edited = row.has_edits ? reinterpret_cast<const u8*>(row.tables.edited)[first / kVector] : 0;
  if (edited) {
    const float* edit = row.edit_values + edit_index(first);
#pragma unroll
    for (int i = 0; i < kVector; ++i)
      if (edited >> i & 1) values.set(i, *edit++);
  }
  return values;
}

DEVICE Floats values_at(View view, int first) {
  const Floats values = load_floats(row.logits, row.dtype, first, row.span);
  return view == kAdjusted && row.adjusted ? adjusted_values(values, first) : values;
}

DEVICE_CALL float adjusted_value_at(int id) {
  if (!is_allowed(id)) return -INFINITY;
  if (row.has_edits && row.tables.edited[id / kStrip] >> id % kStrip & 1) return row.edit_values[edit_index(id)];
  return dense_value(id);
}

DEVICE float value_at(View view, int id) {
  if (!row.span.holds(id)) return -INFINITY;
  return view == kAdjusted && row.adjusted ? adjusted_value_at(id) : load_float(row.logits, row.dtype, id);
}

}  // namespace trt_sampler
