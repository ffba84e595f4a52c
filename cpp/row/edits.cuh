// The tokens that a bias, penalty or ban touches, and where their values lie. prepare/edits.cuh works those out.

// An edit's tally: how often the token counts towards presence and frequency, and these flags.
constexpr u32 kCounted = 1, kCountMask = (1u << 28) - 1;
constexpr u32 kSeen = 1u << 28, kBiased = 1u << 29, kBanned = 1u << 30, kAllowed = 1u << 31;

// Until an edit's value is known, its place holds its token's id, and above that DRY's level: 0, or 1 more than the
// tokens by which its longest repeat passes the allowed length.
constexpr u32 kIdBits = 20, kIdMask = (1u << kIdBits) - 1;

// The edits lie in id order within each four strips, so a token's index follows from the bits before its own.
DEVICE u32 first_edit_of(Tables tables, u32 strip) {
  const uint4 bits = reinterpret_cast<const uint4*>(tables.edited())[strip / 4];
  const u32 in_pair = strip & 1 ? __popc(strip & 2 ? bits.z : bits.x) : 0;
  return tables.first_edit()[strip / 4] + in_pair + (strip & 2 ? __popc(bits.x) + __popc(bits.y) : 0);
}

DEVICE u32 edit_index(Tables tables, u32 id) {
  return first_edit_of(tables, id / kStrip) + __popc(tables.edited()[id / kStrip] & ~(~0u << id % kStrip));
}

DEVICE u32 edited_bits(u32 first) { return reinterpret_cast<const u8*>(Tables::of_row().edited())[first / kVector]; }

// What a feature calls for each token that it changes or bans. The id may lie outside the span.
struct Touch {
  enum Pass { kMark, kTally } pass;  // mark the token in the bitmap, or add to its tally
  Span span = row().span;
  Tables tables = Tables::of_row();
  u32* tallies = row().tallies;

  DEVICE void operator()(u32 id, u32 tally) const {
    if (!span.holds(id)) return;
    if (pass == kMark) return void(atomicOr(tables.edited() + id / kStrip, 1u << id % kStrip));
    const u32 index = edit_index(tables, id);
    tally == kCounted ? atomicAdd(tallies + index, tally) : atomicOr(tallies + index, tally);
  }

  DEVICE void raise_level(u32 level_and_id) const {
    atomicMax(reinterpret_cast<u32*>(row().edit_values) + edit_index(tables, level_and_id & kIdMask), level_and_id);
  }

  // By the whole block.
  DEVICE void each(const int* ids, int count, u32 tally) const {
    FOR_BLOCK (index, count) (*this)(__ldg(ids + index), tally);
  }
};
