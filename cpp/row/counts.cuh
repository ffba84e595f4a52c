// A slot's table of counts: how often each token lies in the window of its penalties.
//
// Idea:      a long context has a byte for each token and kind, and a small hash table for what passes 255. A short one
//            has a bitmap of the tokens, and keeps all counts in the hash table.
// Invariant: it is only a cache of the tokens. A record whose `counted` is not up to date has its tokens walked.
// Cost:      a bitmap, plus the lesser of 8 bytes a token of `max_history` and about 2 bytes a vocabulary entry.

// A token's occurrences that only the repetition penalty sees, and those that all three count.
struct Occurrences {
  u32 seen, counted;

  DEVICE u32 tally() const { return counted | (seen ? kSeen : 0); }
};

struct CountTable {
  // An entry of the hash table is a key of 21 bits, and 1 more than a count. A key may have several.
  static constexpr u32 kFullCell = 255, kCountBits = 11, kFullEntry = (1 << kCountBits) - 1;

  char* memory;
  Counts shape;

  static DEVICE CountTable of(const Launch& launch, int slot) {
    return {launch.counts.memory + slot * launch.counts.slot_bytes, launch.counts};
  }
  static DEVICE u32 key_of(u32 id, bool is_counted) { return 2 * id + is_counted; }

  // Fills in the shape from `max_history`.
  static void lay_out(Counts& shape, int vocab_size) {
    const i64 tokens = shape.max_history, ids = Tables::chunks_of(vocab_size) * kChunk;
    shape.has_cells = 8 * tokens > 2 * ids;
    shape.entries_at = shape.has_cells ? 2 * ids : ids / 8;
    shape.num_entries = ((shape.has_cells ? tokens / kFullCell + tokens / (kFullEntry - 1) + 1 : tokens) + 1) / 2 * 4;
    shape.slot_bytes = tokens ? shape.entries_at + 4ll * shape.num_entries : 0;
  }

  DEVICE int cells(u32 id) const { return shape.has_cells ? __ldg(reinterpret_cast<const u16*>(memory) + id) : 0; }

  DEVICE Occurrences find(u32 id, u32 cells) const {
    Occurrences found{cells & 0xff, cells >> 8};
    if (shape.has_cells && LIKELY(max(found.seen, found.counted) < kFullCell)) return found;
    probe(id, [&](const u32* place) {
      const u32 entry = __ldg(place), count = entry >> (kCountBits + 1) == id && entry ? (entry & kFullEntry) - 1 : 0;
      entry >> kCountBits& 1 ? found.counted += count : found.seen += count;
      return !entry;
    });
    return found;
  }

  // A bit for each of these eight tokens that may have occurred.
  DEVICE u32 may_hold(u32 first) const {
    if (!shape.has_cells) return __ldg(reinterpret_cast<const u8*>(memory) + first / kVector);
    const uint4 cells = __ldg(reinterpret_cast<const uint4*>(memory) + first / kVector);
    const auto any = [](u32 pair) { return __vminu2(pair, 0x10001); };
    const u32 bits = any(cells.x) | any(cells.y) << 2 | any(cells.z) << 4 | any(cells.w) << 6;
    return (bits | bits >> 15) & 0xff;
  }

  DEVICE void prefetch_from(u32 id) const { prefetch(memory + (shape.has_cells ? 2 * id : id / 8)); }

  // Any number of threads may add at once. A thread that is alone finds in its cache what the draw has just looked up.
  template <bool kAlone>
  DEVICE void add(u32 key, u32 count) const {
    const auto replace = [](u32* place, u32 expected, u32 value) {
      if (!kAlone) return atomicCAS(place, expected, value);
      const u32 found = *place;
      if (found == expected) *place = value;
      return found;
    };
    if (shape.has_cells) {
      u32 *word = cells_of(key), before, now = kAlone ? *word : __ldcg(word), taken;
      do {
        before = now, taken = min(count, kFullCell - (before >> key % 4 * 8 & 0xff));
      } while (taken && (now = replace(word, before, before + (taken << key % 4 * 8))) != before);
      if (!(count -= taken)) return;
    } else {
      atomicOr(reinterpret_cast<u32*>(memory) + key / 64, 1u << key / 2 % 32);
    }
    probe(key / 2, [&](u32* place) {
#pragma unroll 1
      for (u32 entry = 0; !entry || (entry >> kCountBits == key && ~entry & kFullEntry);) {
        const u32 start = entry ? entry : key << kCountBits | 1, taken = min(count, ~start & kFullEntry);
        const u32 found = replace(place, entry, start + taken);
        if (found == entry) return !(count -= taken);
        entry = found;
      }
      return false;
    });
  }

  // By one thread alone. An entry that falls to 0 stays its key's.
  DEVICE void remove(u32 key) const {
    bool is_done = false;
    probe(key / 2, [&](u32* place) {
      const u32 entry = *place;
      is_done = entry >> kCountBits == key && (entry & kFullEntry) > 1;
      if (is_done) *place = entry - 1;
      return is_done || !entry;
    });
    if (!is_done && shape.has_cells) *cells_of(key) -= 1u << key % 4 * 8;
  }

 private:
  DEVICE u32* cells_of(u32 key) const { return reinterpret_cast<u32*>(memory) + key / 4; }

  // Calls is_last(entry's address) along the token's probe sequence. At most half of the entries are ever in use.
  template <class IsLast>
  DEVICE void probe(u32 id, IsLast is_last) const {
    const u32 size = shape.num_entries;
    u32* entries = reinterpret_cast<u32*>(memory + shape.entries_at);
#pragma unroll 1
    for (u32 at = __umulhi(id * 0x9E3779B9u, size), left = size; left && !is_last(entries + at); --left)
      at = at + 1 < size ? at + 1 : 0;
  }
};
