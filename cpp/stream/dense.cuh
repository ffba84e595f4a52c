// The pass over a row whose every token is adjusted. That takes most of the registers, so a lane holds one vector at a
// time, and keeps its sums relative to the greatest logit so far.

// What a lane knows about its part of a chunk, in one view.
struct Running {
  Softmax softmax;
  Sums sums{};
  float4 tops{};  // of its vectors

  DEVICE explicit Running(float inverse_temperature) : softmax{-FLT_MAX, inverse_temperature} {}

  DEVICE void raise_top(float top) {
    const float before = softmax.top;
    softmax.top = fmaxf(before, top);
    sums = sums.lowered_by(softmax.bits(before));
  }

  DEVICE void add(const Floats& values, bool with_sum, bool with_moment) {
    tops = {tops.y, tops.z, tops.w, values.top()};
    if (!with_sum) return;
    raise_top(tops.w);
    FOR_UNROLLED (i, kVector) sums.weight += softmax.weight(values[i]);
    if (UNLIKELY(with_moment))
      FOR_UNROLLED (i, kVector) sums.moment += moment_of(softmax.bits(values[i]));
  }
};

DEVICE_CALL void stream_dense() {
  const Share share = Share::of_row();
  const Plan plan = row().plan;
  Reader(kAdjusted).prefetch_strip(share.first * kStripsPerChunk + lane());
#pragma unroll 1
  for (u32 index = share.first; index < row().span.end_chunk(); index += share.stride) {
    Reader(kAdjusted).prefetch_strip((index + share.stride) * kStripsPerChunk + lane());
    const u32 strip = own_strip_in(index), dropped = dropped_bits(Tables::of_row(), strip);
    Running raw(row().raw_inverse_temperature), adjusted(row().inverse_temperature);
#pragma unroll 1
    for (int v = 0; v < kVectorsPerLane; ++v) {
      const u32 first = first_id_in(index, v), bits = of_vector(dropped, v);
      Floats values = raw_values(first);
      raw.add(values, plan.sums_raw, plan.sums_moment);
      values = without_edit(dense_values(values, first), first);
      if (bits & 0xff && values.top() < INFINITY) values = values.without(bits);  // no ban may hide a NaN or +inf
      adjusted.add(values, plan.sums_kept, plan.sums_kept_moment);
    }
    const Tables tables = Tables::of_row();
    float best = own_strip_top(adjusted.tops);
    for_edits_in(tables, strip, [&](float edit) { best = max_or_nan(best, edit); });
    const u32 top = ordered(best), raw_top = ordered(own_strip_top(raw.tops));
    ChunkSummary summary{Max::in_warp(top), Max::in_warp(raw_top)};
    raw.raise_top(unordered(summary.raw_top)), adjusted.raise_top(unordered(summary.top));
    if (plan.sums_kept) for_edits_in(tables, strip, [&](float edit) { adjusted.sums.add(edit, adjusted.softmax); });
    summary.sum = adjusted.sums.total(plan.sums_kept_moment, tables.moments()[index].x);
    summary.raw_sum = raw.sums.total(plan.sums_moment, tables.moments()[index].y);
    tables.best(kAdjusted)[strip] = top >> 16, tables.best(kRaw)[strip] = raw_top >> 16;
    if (plan.has_noise_bounds)
      tables.bounds()[strip] = strip_bound(row().noise(row().purpose), strip, top, summary.top);
    if (lane() == 0) tables.summaries()[index] = summary;
    if (lane() < 2) atomicMax(&row().tops[lane()], lane() == kRaw ? summary.raw_top : summary.top);
  }
}
