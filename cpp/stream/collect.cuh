// After a cluster has streamed a row, its first block gathers the tables.

// What the tables hold on eight strips, on its way from the block that streamed them.
struct RemoteStrips {
  static constexpr u32 kStrips = 8;
  u32 strip, rank;  // rank 0 has nothing to bring
  uint4 best, raw, bounds, summary;

  DEVICE bool has_summary() const { return strip % kStripsPerChunk == 0; }

  static DEVICE RemoteStrips fetch(Tables tables, Plan plan, Span span, u32 blocks, u32 strip) {
    const u32 chunk = strip / kStripsPerChunk,
              rank = chunk < span.end_chunk() ? Share::rank_for(chunk, blocks, span) : 0;
    RemoteStrips strips{strip, rank};
    strips.best = Cluster::read(tables.best(kAdjusted) + strip, rank, rank);
    strips.raw = Cluster::read(tables.best(kRaw) + strip, rank, rank && plan.adjusted);
    strips.bounds = Cluster::read(tables.bounds(plan.adjusted) + strip, rank, rank && plan.has_noise_bounds);
    strips.summary = Cluster::read(tables.summaries() + chunk, rank, rank && strips.has_summary());
    return strips;
  }

  DEVICE void store(Tables tables, Plan plan) const {
    const auto put = [](void* own, uint4 regs) { *static_cast<uint4*>(own) = regs; };
    if (!rank) return;
    put(tables.best(kAdjusted) + strip, best);
    if (plan.adjusted) put(tables.best(kRaw) + strip, raw);
    if (plan.has_noise_bounds) put(tables.bounds(plan.adjusted) + strip, bounds);
    if (has_summary()) put(tables.summaries() + strip / kStripsPerChunk, summary);
  }
};

DEVICE void collect_moments(Tables tables, Span span, u32 blocks) {
#pragma unroll 1
  for (u32 chunk = span.first_chunk() + threadIdx.x; chunk < span.end_chunk(); chunk += kThreads) {
    const u32 rank = Share::rank_for(chunk, blocks, span);
    const uint4 four = Cluster::read(tables.moments() + chunk / 2 * 2, rank, rank);
    if (rank)
      reinterpret_cast<uint2*>(tables.moments())[chunk] = chunk & 1 ? uint2{four.z, four.w} : uint2{four.x, four.y};
  }
}

// Two fetches a thread are in flight, which covers 262,144 tokens.
DEVICE void collect_tables(u32 blocks) {
  constexpr u32 kRound = kThreads * RemoteStrips::kStrips;
  const Tables tables = Tables::of_row(kPlain);
  const Span span = row().span;
  const Plan plan = row().plan;
  const u32 view = threadIdx.x % 2, other = threadIdx.x / 2 + 1;
  const uint4 tops = Cluster::read(row().tops, other & (blocks - 1), other < blocks);
#pragma unroll 1
  for (u32 start = span.first_strip(); start < span.end_strip(); start += 2 * kRound) {
    const u32 strip = start + threadIdx.x * RemoteStrips::kStrips;
    const RemoteStrips first = RemoteStrips::fetch(tables, plan, span, blocks, strip);
    if (start + kRound < span.end_strip())
      RemoteStrips::fetch(tables, plan, span, blocks, strip + kRound).store(tables, plan);
    first.store(tables, plan);
  }
  if (UNLIKELY(plan.sums_moment | plan.sums_kept_moment)) collect_moments(tables, span, blocks);
  if (other < blocks) atomicMax(&row().tops[view], view == kRaw ? tops.y : tops.x);
}
