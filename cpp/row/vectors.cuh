// Loading logits, by eights or one at a time. Ids outside the span read as -inf.

DEVICE int bytes_of(int dtype) { return dtype == kFloat32 ? 4 : 2; }

// Whether `count` logits from `first` on, which lies at `address`, can be read by aligned loads.
DEVICE bool is_whole(const void* address, u32 first, u32 count, Span span) {
  return !UNLIKELY((reinterpret_cast<uintptr_t>(address) % 16 != 0) | (first < span.begin) |
                   (first + count > span.end));
}

// Whether each vector is aligned, and is either all inside the span or all outside.
DEVICE bool is_regular(const void* logits, Span span) {
  return !UNLIKELY(reinterpret_cast<uintptr_t>(logits) % 16 | (span.begin | span.end) % kVector);
}

// Eight logits as they lie in memory.
template <class T>
struct Vector {
  static constexpr int kRegs = kVector * sizeof(T) / 4;
  static constexpr bool kIsFloat = std::is_same_v<T, float>, kIsHalf = std::is_same_v<T, __half>;
  static constexpr u32 kMinusInfinity = kIsFloat ? 0xff800000u : kIsHalf ? 0xfc00u : 0xff80u;
  using Bits = std::conditional_t<kIsFloat, u32, u16>;
  using Pair = std::conditional_t<kIsHalf, __half2, __nv_bfloat162>;

  u32 regs[kRegs];

  // read(address) gives 16 bytes.
  template <class Read>
  static DEVICE Vector load_aligned(const T* address, Read read) {
    Vector vector;
#pragma unroll
    for (int i = 0; i < kRegs; i += 4) {
      const uint4 part = read(reinterpret_cast<const uint4*>(address) + i / 4);
      vector.regs[i] = part.x, vector.regs[i + 1] = part.y, vector.regs[i + 2] = part.z, vector.regs[i + 3] = part.w;
    }
    return vector;
  }

  static DEVICE Vector load_aligned(const T* address) {
    return load_aligned(address, [](const uint4* part) { return __ldg(part); });
  }

  // For a regular row. It has no branch, so several can be in flight at once.
  static DEVICE Vector load_regular(const T* logits, u32 first, Span span) {
    return span.holds(first) ? load_aligned(logits + first) : Vector{}.without(0xff);
  }

  // For any alignment. The span must have a logit on either side of the eight.
  static DEVICE Vector load_unaligned(const T* first) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(first);
    const u32* words = reinterpret_cast<const u32*>(address & ~uintptr_t{3});
    Vector vector;
    FOR_UNROLLED (i, kRegs)
      vector.regs[i] =
          kIsFloat ? __ldg(words + i) : __funnelshift_r(__ldg(words + i), __ldg(words + i + 1), address % 4 * 8);
    return vector;
  }

  static DEVICE Vector load(const T* logits, u32 first, Span span) {
    if (is_whole(logits + first, first, kVector, span)) return load_aligned(logits + first);
    if (span.surrounds(first, kVector)) return load_unaligned(logits + first);
    Vector vector = Vector{}.without(0xff);
    if (first < span.end) {  // cut by the span: shift the logits in one by one
#pragma unroll 1
      for (u32 id = first; id < first + kVector; ++id) {
        const u32 bits = span.holds(id) ? __ldg(reinterpret_cast<const Bits*>(logits) + id) : kMinusInfinity;
        FOR_UNROLLED (i, kRegs)
          vector.regs[i] = __funnelshift_rc(vector.regs[i], i + 1 < kRegs ? vector.regs[i + 1] : bits, 8 * sizeof(T));
      }
    }
    return vector;
  }

  DEVICE Pair pair(int i) const { return reinterpret_cast<const Pair&>(regs[i]); }

  DEVICE float operator[](int i) const {
    if constexpr (kIsFloat) return __uint_as_float(regs[i]);
    if constexpr (kIsHalf) return __half2float(__ushort_as_half(regs[i / 2] >> i % 2 * 16));
    return __uint_as_float(i % 2 ? regs[i / 2] & 0xffff0000u : regs[i / 2] << 16);
  }

  // The greatest of the eight, or NaN. 16-bit logits leave two, the greatest in even and in odd places.
  DEVICE auto top() const {
    if constexpr (kIsFloat) {
      float top = (*this)[0];
#pragma unroll
      for (int i = 1; i < kVector; ++i) top = max_or_nan(top, (*this)[i]);
      return top;
    } else {
      return __hmax2_nan(__hmax2_nan(pair(0), pair(1)), __hmax2_nan(pair(2), pair(3)));
    }
  }

  // A bit for each logit that is `least` or more.
  DEVICE u32 at_least(float least) const {
    u32 bits = 0;
    if constexpr (kIsFloat) {
      FOR_UNROLLED (i, kVector) bits |= (*this)[i] >= least ? 1 << i : 0;
      return bits;
    } else {
      Pair both;
      if constexpr (kIsHalf) both.x = both.y = __float2half_ru(least);
      if constexpr (!kIsHalf) both.x = both.y = __float2bfloat16_ru(least);
      FOR_UNROLLED (i, kRegs) bits |= __hge2_mask(pair(i), both) & 0x20001u << 2 * i;
      return (bits | bits >> 16) & 0xff;
    }
  }

  // A bit for each token whose key is `floor` or more, where the first token's id is `first`.
  DEVICE u32 reaching(Key floor, u32 first) const {
    const u32 bits = at_least(value_of(floor)), last = id_of(floor);
    if (LIKELY(last >= first + kVector - 1)) return bits;
    return at_least(unordered((floor >> 32) + 1)) | (last < first ? 0 : bits & ~(~1u << (last - first)));
  }

  // With -inf for each logit whose bit is set in the low byte.
  DEVICE Vector without(u32 dropped) const {
    Vector kept;
    FOR_UNROLLED (i, kRegs) {
      if constexpr (kIsFloat) {
        kept.regs[i] = dropped >> i & 1 ? kMinusInfinity : regs[i];
      } else {  // the product moves four bits to the bytes' signs, and prmt spreads each over a half
        u32 mask;
        asm("prmt.b32 %0, %1, 0, %2;"
            : "=r"(mask)
            : "r"((dropped >> i / 2 * 4 & 15) * 0x10204080u), "r"(i % 2 ? 0xbbaa : 0x9988));
        kept.regs[i] = (regs[i] & ~mask) | (kMinusInfinity * 0x10001u & mask);
      }
    }
    return kept;
  }

  // A copy that the compiler cannot see through, or it would keep 32 unpacked logits between passes, and spill.
  DEVICE Vector opaque() const {
    Vector copy = *this;
    FOR_UNROLLED (i, kRegs) asm volatile("" : "+r"(copy.regs[i]));
    return copy;
  }

  DEVICE Vector<float> widened() const {
    Vector<float> wide;
    FOR_UNROLLED (i, kVector) wide.set(i, (*this)[i]);
    return wide;
  }

  DEVICE void set(int i, float value) { regs[i] = __float_as_uint(value); }
};

using Floats = Vector<float>;

// Returns use(a value of the type).
template <class Use>
DEVICE auto with_dtype(int dtype, Use use) {
  return LIKELY(dtype == kBfloat16) ? use(__nv_bfloat16{}) : dtype == kFloat16 ? use(__half{}) : use(float{});
}

// Returns use(the eight logits from `first` on), whatever their type.
template <class Use>
DEVICE auto with_vector(const char* logits, int dtype, u32 first, Span span, Use use) {
  return with_dtype(dtype, [&](auto zero) {
    return use(Vector<decltype(zero)>::load(reinterpret_cast<const decltype(zero)*>(logits), first, span));
  });
}

DEVICE Floats load_floats(const char* logits, int dtype, u32 first, Span span) {
  return with_vector(logits, dtype, first, span, [](const auto& vector) { return vector.widened(); });
}

DEVICE float load_float(const char* logits, int dtype, u32 id) {
  if (dtype == kFloat32) return __ldg(reinterpret_cast<const float*>(logits) + id);
  const u16 bits = __ldg(reinterpret_cast<const u16*>(logits) + id);
  return dtype == kBfloat16 ? __uint_as_float(bits << 16) : __half2float(__ushort_as_half(bits));
}
