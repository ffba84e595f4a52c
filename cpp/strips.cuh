// Going back to the strips that the stream's table says can matter.
#pragma once

#include "histogram.cuh"
#include "totals.cuh"

namespace trt_sampler {

constexpr u32 kFewStrips = kThreads / (kStrip / kVector);  // as many as the block reads at once

// The strips of one view of the row, with that view's ordered maximum.
struct Strips {
  View view;
  u32 top;

  static DEVICE Strips of(View view) { return {view, row.tops[view]}; }

  DEVICE const u16* table() const { return Tables::of_row().best(row.plan.adjusted ? view : kAdjusted); }

  // 16 bits hold a bf16 logit exactly. For any other they are a bucket, whose two ends bound it.
  DEVICE bool exact() const { return row.dtype == kBfloat16 && (view == kRaw || !row.plan.adjusted); }

  // The bf16 number in a bucket: its least if positive, and its greatest if negative.
  static DEVICE u32 on_grid(u32 entry) { return entry << 16 | (entry >= 0x8000 ? 0 : 0xffff); }

  // No token in this strip has a greater key.
  DEVICE Key ceiling(u32 strip) const {
    const u32 entry = table()[strip];
    return make_key(exact() ? on_grid(entry) : min(entry << 16 | 0xffff, top), strip * kStrip);
  }
};

// A thread's entries of a table: four pairs, far apart. Real vocabularies have their best tokens at low ids, and
// this spreads those over the threads. Entries past the end are 0.
struct Entries {
  static constexpr int kCount = 8;
  u32 pairs[kCount / 2], first_strip;

  DEVICE u32 operator[](int i) const { return i % 2 ? pairs[i / 2] >> 16 : pairs[i / 2] & 0xffff; }
  DEVICE u32 strip(u32 i) const { return first_strip + i / 2 * 2 * kThreads + i % 2; }

  DEVICE u32 greatest() const {
    const u32 pair = __vmaxu2(__vmaxu2(pairs[0], pairs[1]), __vmaxu2(pairs[2], pairs[3]));
    return max(pair >> 16, pair & 0xffff);
  }

  // A bit for each entry that is `least` or more.
  DEVICE u32 at_least(u32 least) const {
    u32 bits = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) bits |= (i % 2 ? pairs[i / 2] : pairs[i / 2] << 16) >= least << 16 ? 1 << i : 0;
    return bits;
  }
};

template <class Visit>
DEVICE void for_own_entries(Strips strips, Visit visit) {
  const u32* pairs = reinterpret_cast<const u32*>(strips.table());
  const u32 end = row.span.end_strip() / 2;
#pragma unroll 1
  for (u32 first = row.span.first_strip() / 2 + threadIdx.x; first < end; first += Entries::kCount / 2 * kThreads) {
    Entries entries{{}, 2 * first};
#pragma unroll
    for (int i = 0; i < Entries::kCount / 2; ++i)
      entries.pairs[i] = first + i * kThreads < end ? pairs[first + i * kThreads] : 0;
    visit(entries);
  }
}

// Adds strip_of(i) for each set bit i to the picks.
template <class StripOf>
DEVICE void pick(u32 bits, StripOf strip_of) {
  if (!bits) return;
  const int count = __popc(bits);
  int at = atomicAdd(&scratch.num_picked, count);
  if (at + count > kMaxPicked) return;
#pragma unroll 1
  do {
    const u32 i = 31 - __clz(bits);
    scratch.picked[at++] = strip_of(i);
    bits ^= 1 << i;
  } while (bits);
}

// The strips that passed a test. If there are too many to list it is all strips, and the user tests them again.
struct Picked {
  u32 count;
  int all_from;  // the first strip, or -1

  DEVICE u32 operator[](u32 index) const { return listed() ? scratch.picked[index] : all_from + index; }
  DEVICE bool listed() const { return all_from < 0; }

  static DEVICE Picked so_far() {
    __syncthreads();
    const u32 count = scratch.num_picked;
    return count <= kMaxPicked
               ? Picked{count, -1}
               : Picked{row.span.end_strip() - row.span.first_strip(), static_cast<int>(row.span.first_strip())};
  }
};

// Drops the strips whose bucket is the floor's, but which still hold no key that reaches it.
DEVICE_CALL u32 without_late_ties(Strips strips, Key floor, u32 bits, u32 first_strip) {
  const Entries entries{{}, first_strip};
#pragma unroll 1
  for (u32 left = bits; left; left &= left - 1)
    if (strips.ceiling(entries.strip(__ffs(left) - 1)) < floor) bits ^= left & -left;
  return bits;
}

// Picks the strips that may hold a key of `floor` or more. The scratch must be clear.
DEVICE Picked pick_reaching(Strips strips, Key floor, bool splits_ties) {
  for_own_entries(strips, [&](const Entries& entries) {
    u32 bits = entries.at_least(floor >> 48);
    if (splits_ties && bits) bits = without_late_ties(strips, floor, bits, entries.first_strip);
    pick(bits, [&](u32 i) { return entries.strip(i); });
  });
  return Picked::so_far();
}

// Calls visit(first id) for each vector of these strips.
template <class Visit>
DEVICE void for_vectors(Picked picked, const Reader& reader, Visit visit) {
  constexpr int kPerStrip = kStrip / kVector;
  if (UNLIKELY(picked.count > kFewStrips)) {  // a thread's reads wait for each other, so start them all
#pragma unroll 1
    for (u32 index = threadIdx.x; index < picked.count; index += kThreads) reader.prefetch_strip(picked[index]);
  }
#pragma unroll 1
  for (u32 index = threadIdx.x / kPerStrip; index < picked.count; index += kThreads / kPerStrip)
    visit(picked[index] * kStrip + threadIdx.x % kPerStrip * kVector);
}

// Calls visit(values, first id) for every vector that may hold a key of `floor` or more. Empties the list first.
template <class Visit>
DEVICE void for_vectors_reaching(Strips strips, Key floor, Visit visit) {
  __syncthreads();  // an earlier walk may still be reading the counters
  if (threadIdx.x == 0) scratch.num_picked = scratch.num_listed = 0;
  __syncthreads();
  const Reader reader(strips.view);
  for_vectors(pick_reaching(strips, floor, floor >> 32 == strips.top), reader,
              [&](u32 first) { visit(reader.eight(first), first); });
}

// The sum of term(value, id) over the tokens with a key of `floor` or more.
template <class T, class Term>
DEVICE T sum_reaching(Strips strips, Key floor, Term term) {
  const float least = value_of(floor);
  const u32 last_id = id_of(floor);
  T sum = 0;
  for_vectors_reaching(strips, floor, [&](const Floats& values, u32 first) {
#pragma unroll
    for (int i = 0; i < kVector; ++i)
      if ((values[i] > least) | ((values[i] == least) & (first + i <= last_id))) sum += term(values[i], first + i);
  });
  return block_reduce<Sum>(sum);
}

DEVICE_CALL int count_reaching(Strips strips, Key floor) {
  return sum_reaching<u32>(strips, floor, [](float, int) { return 1u; });
}

DEVICE_CALL Mass mass_reaching(Strips strips, Key floor) {
  const Softmax softmax{unordered(strips.top), row.inverse_temperature};
  return sum_reaching<Mass>(strips, floor, [&](float value, int) { return softmax.mass(value); });
}

// Lists those of the tokens `first + i`, for each set bit i, that reach `floor`. Returns whether there was room.
DEVICE bool list_tokens(const Reader& reader, u32 first, u32 bits, Key floor) {
#pragma unroll 1
  while (bits) {
    const u32 i = 31 - __clz(bits);
    bits ^= 1 << i;
    const Key key = make_key(reader[first + i], first + i);
    if (key < floor) continue;
    const int at = atomicAdd(&scratch.num_listed, 1);
    if (at >= kListCapacity) return false;
    scratch.list[at] = key;
  }
  return true;
}

// Both of these list the picked strips' tokens with a key of `floor` or more, in any order, and return their count.
// A count past the capacity means that the list is of no use. Four lanes read each strip.
DEVICE int list_from_few(View view, Picked picked, Key floor) {
  const Reader reader(view);
  const u32 first = picked[threadIdx.x / 4] * kStrip + threadIdx.x % 4 * kVector;
  if (threadIdx.x / 4 < picked.count) list_tokens(reader, first, reader.may_reach(first, value_of(floor)), floor);
  __syncthreads();
  return scratch.num_listed;
}

DEVICE_CALL int list_from_many(View view, Picked picked, Key floor) {
  const Reader reader(view);
  // Where comparing raw logits is the whole test, list the ids first and fetch their values together afterwards: so
  // many strips push each other out of the cache, and fetching one by one would wait for L2 each time.
  const bool ids_first = !reader.adjusts && static_cast<u32>(floor) % kVector == 0;
  bool has_room = true;
  for_vectors(picked, reader, [&](u32 first) {
    if (!has_room) return;
    // Ties past the floor's id do not count.
    u32 bits = reader.may_reach(first, unordered((floor >> 32) + (first > static_cast<u32>(id_of(floor)))));
    if (!ids_first) {
      has_room = list_tokens(reader, first, bits, floor);
    } else if (bits) {
      int at = atomicAdd(&scratch.num_listed, __popc(bits));
      has_room = at + __popc(bits) <= kListCapacity;
#pragma unroll 1
      for (; has_room && bits; bits &= bits - 1) scratch.list[at++] = first + __ffs(bits) - 1;
    }
  });
  __syncthreads();
  const int count = scratch.num_listed;
  if (!ids_first || count > kListCapacity) return count;
#pragma unroll 2
  for (int index = threadIdx.x; index < count; index += kThreads) {
    const u32 id = scratch.list[index];
    scratch.list[index] = make_key(load_float(reader.logits, reader.dtype, id), id);
  }
  __syncthreads();
  return count;
}

}  // namespace trt_sampler
