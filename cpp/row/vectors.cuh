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

  static DEVICE Vector banned() {
    Vector vector;
    FOR_UNROLLED (i, kRegs) vector.regs[i] = kIsFloat ? kMinusInfinity : kMinusInfinity * 0x10001u;
    return vector;
  }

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
    return span.holds(first) ? load_aligned(logits + first) : banned();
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
    Vector vector = banned();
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

  // For an index that only the running kernel knows, by which no register can be reached.
  DEVICE float at(u32 index) const {
    Vector left = *this;
#pragma unroll
    for (int count = kRegs / 2; count; count /= 2)  // the compiler would turn plain selects into an array in memory
      FOR_UNROLLED (i, count)
        left.regs[i] =
            __byte_perm(left.regs[i], left.regs[i + count], index & count * kVector / kRegs ? 0x7654 : 0x3210);
    return !kIsFloat && index % 2 ? left[1] : left[0];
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

  DEVICE float greatest() const {
    if constexpr (kIsFloat) return top();
    if constexpr (!kIsFloat) return float(__hmax_nan(top().x, top().y));
  }

  // The least number of its type that is `value` or more, twice.
  static DEVICE Pair pair_from(float value) {
    if constexpr (kIsHalf) return __half2half2(__float2half_ru(value));
    if constexpr (!kIsHalf) return __bfloat162bfloat162(__float2bfloat16_ru(value));
  }

  // A bit for each logit that is `least` or more.
  DEVICE u32 at_least(float least) const {
    u32 bits = 0;
    if constexpr (kIsFloat) {
      FOR_UNROLLED (i, kVector) bits |= (*this)[i] >= least ? 1 << i : 0;
      return bits;
    } else {
      FOR_UNROLLED (i, kRegs) bits |= __hge2_mask(pair(i), pair_from(least)) & 0x20001u << 2 * i;
      return (bits | bits >> 16) & 0xff;
    }
  }

  DEVICE u32 finite() const { return at_least(-FLT_MAX); }

  // With -inf for each logit below `least`, or for each of the others. It takes a third of the work of without().
  template <bool kDropsBelow = true>
  DEVICE Vector cut_at(float least) const {
    Vector kept;
    FOR_UNROLLED (i, kRegs) {
      u32 reach = (*this)[i] >= least ? ~0u : 0;
      if constexpr (!kIsFloat) reach = __hge2_mask(pair(i), pair_from(least));
      const u32 keep = kDropsBelow ? reach : ~reach;
      kept.regs[i] = (regs[i] & keep) | (banned().regs[i] & ~keep);
    }
    return kept;
  }

  // A bit for each token whose key is `floor` or more, where the first token's id is `first`.
  DEVICE u32 reaching(Key floor, u32 first) const {
    const u32 bits = at_least(value_of(floor)), last = id_of(floor);
    if (LIKELY(last >= first + kVector - 1)) return bits;
    return at_least(next_above(value_of(floor))) | (last < first ? 0 : bits & ~(~1u << (last - first)));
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

  DEVICE Vector negated() const {
    Vector copy;
    FOR_UNROLLED (i, kRegs) copy.regs[i] = regs[i] ^ (kIsFloat ? 0x80000000u : 0x80008000u);
    return copy;
  }

  // A copy that the compiler cannot see through, or it would keep 32 unpacked logits between passes, and spill.
  DEVICE Vector opaque() const {
    Vector copy = *this;
    FOR_UNROLLED (i, kRegs) asm volatile("" : "+r"(copy.regs[i]));
    return copy;
  }

  // The sum of term(logit).
  template <class Term>
  DEVICE float sum(Term term) const {
    float chains[2] = {};
    FOR_UNROLLED (i, kVector) chains[i % 2] += term((*this)[i]);
    return chains[0] + chains[1];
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

// In two steps, so that other loads can start in between.
DEVICE u32 load_bits(const char* logits, int dtype, u32 id) {
  return dtype == kFloat32 ? __ldg(reinterpret_cast<const u32*>(logits) + id)
                           : __ldg(reinterpret_cast<const u16*>(logits) + id);
}
DEVICE float from_bits(u32 bits, int dtype) {
  return dtype == kFloat16 ? __half2float(__ushort_as_half(bits))
                           : __uint_as_float(dtype == kBfloat16 ? bits << 16 : bits);
}
DEVICE float load_float(const char* logits, int dtype, u32 id) {
  return from_bits(load_bits(logits, dtype, id), dtype);
}
