// The pass over a drafter's row at its own width, where nothing else adjusts it. The tables, like the noise, go by the
// target's ids, so a lane takes each strip, and reads the columns that lie in it.

// Calls visit(value) for the columns from place `begin` up to `end` in the order of their ids, and for some -inf.
template <class Visit>
DEVICE void for_columns(u32 begin, u32 end, Visit visit) {
  const Narrow& narrow = shared_launch().narrow;
  if (narrow.order) {
#pragma unroll 4
    for (u32 at = begin; at < end; ++at) visit(load_float(row().logits, row().dtype, __ldg(narrow.order + at)));
    return;
  }
#pragma unroll 1
  for (u32 first = begin / kVector * kVector; first < end; first += kVector) {
    const u32 outside = ~(~0u << (max(begin, first) - first)) | ~0u << min(end - first, kVector);
    const Floats values = with_vector(row().logits, row().dtype, first, {0, u32(narrow.width)},
                                      [&](const auto& vector) { return vector.without(outside).widened(); });
    FOR_UNROLLED (i, kVector) visit(values[i]);
  }
}

DEVICE_CALL void stream_narrow() {
  const Narrow& narrow = shared_launch().narrow;
  const Share share = Share::of_row();
#pragma unroll 1
  for (int at = 128 * threadIdx.x; at < narrow.width * bytes_of(row().dtype); at += 128 * kThreads)
    prefetch(row().logits + at);
#pragma unroll 1
  for (u32 chunk = share.first; chunk < row().span.end_chunk(); chunk += share.stride) {
    const u32 strip = chunk * kStripsPerChunk + lane(), begin = __ldg(narrow.starts + strip),
              end = __ldg(narrow.starts + strip + 1);
    float best = -INFINITY;
    for_columns(begin, end, [&](float value) { best = max_or_nan(best, value); });
    Running all{best, {fmaxf(best, -FLT_MAX), row().inverse_temperature}};
    if (row().plan.sums_kept)
      for_columns(begin, end, [&](float value) { all.sums.weight += all.softmax.weight(value); });
    finish_chunk(chunk, strip, all, all);
  }
}
