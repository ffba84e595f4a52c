// Going back to the strips that the stream's table says can matter.

constexpr int kLanesPerStrip = kStrip / kVector;       // each reads a vector of it
constexpr u32 kFewStrips = kThreads / kLanesPerStrip;  // as many as the block reads at once

// The least entry of a strip that may hold a key of some floor or more. Ties with the floor count only up to its id.
struct Reach {
  u32 last_strip, through_last, after_last;
};

// The strips of one view of the row, with that view's ordered maximum.
struct Strips {
  View view;
  u32 top;

  static DEVICE Strips of(View view) { return {view, row().tops[view & kRaw]}; }

  DEVICE const u16* table() const {
    return Tables::of_row(view).best(view == kRaw && row().plan.adjusted ? kRaw : kAdjusted);
  }

  DEVICE bool is_raw() const { return view != kAdjusted || !is_adjusted(); }

  // 16 bits hold a bf16 logit exactly. For any other they are a bucket, whose two ends bound it.
  DEVICE bool exact() const { return row().dtype == kBfloat16 && is_raw(); }

  // The bf16 number in a bucket: its least if positive, and its greatest if negative.
  static DEVICE u32 on_grid(u32 entry) { return entry << 16 | (entry >= 0x8000 ? 0 : 0xffff); }

  // No token of a strip with this entry has a greater ordered value.
  DEVICE u32 ceiling(u32 entry) const { return exact() ? on_grid(entry) : min(entry << 16 | 0xffff, top); }

  DEVICE Reach reach(Key floor) const {
    const u32 value = floor >> 32, entry = value >> 16;
    return {static_cast<u32>(id_of(floor)) / kStrip, entry + (ceiling(entry) < value),
            entry + (ceiling(entry) <= value)};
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
    FOR_UNROLLED (i, kCount) bits |= (i % 2 ? pairs[i / 2] : pairs[i / 2] << 16) >= least << 16 ? 1 << i : 0;
    return bits;
  }

  // A bit for each entry that is within reach, where entry i is that of strip_of(i).
  template <class StripOf>
  DEVICE u32 within(Reach reach, StripOf strip_of) const {
    u32 bits = 0;
    FOR_UNROLLED (i, kCount)
      bits |= (*this)[i] >= (strip_of(i) <= reach.last_strip ? reach.through_last : reach.after_last) ? 1 << i : 0;
    return bits;
  }
};

template <class Visit>
DEVICE void for_own_entries(Strips strips, Visit visit) {
  const u32* pairs = reinterpret_cast<const u32*>(strips.table());
  const u32 end = row().span.end_strip() / 2;
#pragma unroll 1
  for (u32 first = row().span.first_strip() / 2 + threadIdx.x; first < end; first += Entries::kCount / 2 * kThreads) {
    const u32* own = pairs + first;
    Entries entries{{}, 2 * first};
    FOR_UNROLLED (i, Entries::kCount / 2) entries.pairs[i] = first + i * kThreads < end ? own[i * kThreads] : 0;
    visit(entries);
  }
}

// Adds strip_of(i) for each set bit i to the picks. Past `most` they are only counted.
template <class StripOf>
DEVICE void pick(u32 bits, StripOf strip_of, int most = kMaxPicked) {
  if (!bits) return;
  const int count = __popc(bits);
  int at = atomicAdd(&scratch().num_picked, count);
  if (at + count > most) return;
#pragma unroll 1
  do {
    const u32 i = 31 - __clz(bits);
    scratch().picked[at++] = strip_of(i);
    bits ^= 1 << i;
  } while (bits);
}

// The strips that passed a test. If there are too many to list it is all strips, and the user tests them again.
struct Picked {
  u32 count;
  u32 end = 0;  // unless it is 0, the strips are those before it. They go backwards, since a row's end is still in L2.

  DEVICE u32 operator[](u32 index) const { return listed() ? scratch().picked[index] : end - 1 - index; }
  DEVICE bool listed() const { return !end; }

  static DEVICE Picked all() { return {row().span.end_strip() - row().span.first_strip(), row().span.end_strip()}; }

  static DEVICE Picked so_far() {
    __syncthreads();
    const u32 count = scratch().num_picked;
    return count <= kMaxPicked ? Picked{count} : all();
  }
};

// Picks the strips that may hold a key of `floor` or more. Without `splits_ties`, which is quicker, it takes all that
// tie with the floor. The scratch must be clear.
DEVICE Picked pick_reaching(Strips strips, Key floor, bool splits_ties) {
  for_own_entries(strips, [&](const Entries& entries) {
    const auto strip_of = [&](u32 i) { return entries.strip(i); };
    pick(splits_ties ? entries.within(strips.reach(floor), strip_of) : entries.at_least(floor >> 48), strip_of);
  });
  return Picked::so_far();
}

// The same from any state of the scratch. It empties the list, and leaves the bins alone.
DEVICE Picked pick_afresh(Strips strips, Key floor) {
  update_shared([&] { scratch().num_picked = scratch().num_listed = 0; });
  return pick_reaching(strips, floor, true);
}

DEVICE u32 own_vector_in(u32 strip) { return strip * kStrip + threadIdx.x % kLanesPerStrip * kVector; }

// Where a thread has several strips to read in turn, this starts them all.
DEVICE_CALL void prefetch_strips(Picked picked, View view) {
  const Reader reader(view);
  FOR_BLOCK (index, picked.count) reader.prefetch_strip(picked[index]);
}
DEVICE void prefetch_many(Picked picked, View view) {
  if (UNLIKELY(picked.count > 2 * kFewStrips)) prefetch_strips(picked, view);
}
