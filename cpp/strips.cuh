// Going back to the strips that the stream's table says can matter.
#pragma once

#include "stream.cuh"

namespace trt_sampler {

// The strips of one view of the row, with that view's ordered maximum.
struct Strips {
  View view;
  u32 top;

  DEVICE const u16* table() const { return row.tables.best[row.adjusted ? view : kAdjusted]; }

  // 16 bits hold a bf16 logit exactly. For any other they are a bucket, whose two ends bound it.
  DEVICE bool exact() const { return row.dtype == kBfloat16 && (view == kRaw || !row.adjusted); }

  // No token in a strip with this table entry has a greater key.
  static DEVICE Key ceiling(u32 entry, int strip, bool exact, u32 top) {
    const bool low_bits_clear = exact && entry >= 0x8000;  // those of a negative number are all set
    return make_key(min(entry << 16 | (low_bits_clear ? 0 : 0xffffu), top), strip * kStrip);
  }
};

// Calls visit(strip) for this thread's strips. They run along diagonals: free of bank conflicts, and neighbours
// fall to different warps, which matters because real vocabularies have their best tokens at low ids.
template <class Visit>
DEVICE void for_own_strips(Visit visit) {
  const int end = row.span.end_strip();
#pragma unroll 8
  for (int strip = row.span.first_strip() + (threadIdx.x + 32 * lane()) % kThreads; strip < end; strip += kThreads)
    visit(strip);
}

// The strips that passed a test. If there are too many to list it is all strips, and the user tests them again.
struct Picked {
  int count;
  bool listed;

  DEVICE int operator[](int index) const { return listed ? scratch.picked[index] : row.span.first_strip() + index; }

  // Also empties the list, which saves its users a barrier.
  template <class Test>
  static DEVICE Picked where(Test test) {
    __syncthreads();  // an earlier walk may still be reading the picks or the list
    if (threadIdx.x == 0) scratch.num_picked = scratch.num_listed = 0;
    u64 passed = 0;  // 64 strips a thread cover the largest vocabulary
    int first = -1;
    for_own_strips([&](int strip) {
      if (first < 0) first = strip;
      passed |= static_cast<u64>(test(strip)) << (strip - first) / kThreads;
    });
    __syncthreads();
    if (passed) {
      for (int at = atomicAdd(&scratch.num_picked, __popcll(passed)); passed && at < kMaxPicked; passed &= passed - 1)
        scratch.picked[at++] = first + (__ffsll(passed) - 1) * kThreads;
    }
    __syncthreads();
    const int count = scratch.num_picked;
    return count <= kMaxPicked ? Picked{count, true} : Picked{row.span.end_strip() - row.span.first_strip(), false};
  }
};

// Calls visit(values, first id) for every vector that may hold a key of `floor` or more. Empties the list first.
template <class Visit>
DEVICE void for_vectors_reaching(Strips strips, Key floor, Visit visit) {
  const u16* table = strips.table();
  const bool exact = strips.exact();
  const Picked picked =
      Picked::where([&](int strip) { return Strips::ceiling(table[strip], strip, exact, strips.top) >= floor; });
  constexpr int kPerStrip = kStrip / kVector;
  const auto first_id = [&](int index) { return picked[index / kPerStrip] * kStrip + index % kPerStrip * kVector; };
  const int count = picked.count * kPerStrip;
  for (int index = threadIdx.x; index < count; index += kThreads) {
    const int first = first_id(index);
    visit(values_at(strips.view, first), first);
  }
}

// The sum of term(value, id) over the tokens with a key of `floor` or more.
template <class T, class Term>
DEVICE T sum_reaching(Strips strips, Key floor, Term term) {
  const float least = value_of(floor);
  const u32 last_id = id_of(floor);
  T sum = 0;
  for_vectors_reaching(strips, floor, [&](const Floats& values, int first) {
#pragma unroll
    for (int i = 0; i < kVector; ++i)
      if (values[i] > least || (values[i] == least && first + i <= last_id)) sum += term(values[i], first + i);
  });
  return block_reduce<Sum>(sum);
}

DEVICE_CALL int count_reaching(Strips strips, Key floor) {
  return sum_reaching<u32>(strips, floor, [](float, int) { return 1u; });
}

DEVICE_CALL Mass mass_reaching(Strips strips, Key floor, Softmax softmax) {
  return sum_reaching<Mass>(strips, floor, [&](float value, int) { return softmax.mass(value); });
}

// Lists the tokens with a key of `floor` or more, in any order. A count past the capacity means that some are lost.
DEVICE_CALL int list_reaching(Strips strips, Key floor) {
  const float least = value_of(floor);
  const u32 last_id = id_of(floor);
  for_vectors_reaching(strips, floor, [&](const Floats& values, int first) {
    u32 reached = 0;
#pragma unroll
    for (int i = 0; i < kVector; ++i)
      reached |= (values[i] > least || (values[i] == least && first + i <= last_id)) << i;
    if (!reached) return;
    int at = atomicAdd(&scratch.num_listed, __popc(reached));
    if (at + __popc(reached) > kListCapacity) return;
#pragma unroll
    for (int i = 0; i < kVector; ++i)
      if (reached >> i & 1) scratch.list[at++] = make_key(values[i], first + i);
  });
  __syncthreads();
  return scratch.num_listed;
}

}  // namespace trt_sampler
