// The routine that streams each kind of row, where the kernel's own body does not.

template <Adjustments kAdjustments, class T>
DEVICE_CALL void stream() {
  const bool alone = kAdjustments > kNone && row().plan.streams_alone;
  const Share share = alone ? Share::of(0, 1, row().span) : Share::of(Cluster().rank, Cluster().size, row().span);
  const auto load = [](u32 index) {
    const Span span = row().span;
    if constexpr (kAdjustments != kDense) {
      return Chunk<T>::load(row().logits, index, span, Streamer::of(shared_launch()));
    } else {
      prefetch_counts(index * kChunk + lane() * kStrip);
      if (is_narrow() || !is_whole(row().logits, index * kChunk, kChunk, span))
        return Chunk<float>::of<true>(index, [](u32 first) { return raw_values(first); });
      return with_dtype(row().dtype, [&](auto zero) {
        const auto* logits = reinterpret_cast<const decltype(zero)*>(row().logits);
        return Chunk<float>::of(
            index, [&](u32 first) { return Vector<decltype(zero)>::load_aligned(logits + first).widened(); });
      });
    }
  };
  const u32 end = row().span.end_chunk();
  if (share.first < end) stream_from<kAdjustments>(load(share.first), share, end, load);
}

template <Adjustments kAdjustments>
DEVICE void stream_any_dtype() {
  with_dtype(row().dtype, [](auto zero) { stream<kAdjustments, decltype(zero)>(); });
}

// Streams this block's share of the row. kAgain promises that the row is adjusted.
template <bool kAgain = false>
DEVICE void stream_row() {
  if (row().plan.adjusted && row().plan.has_edits) build_edits();
  __syncthreads();  // for the edits; it also shows the compiler that the warps are whole
  if (!kAgain && !row().plan.adjusted) return stream_any_dtype<kNone>();
  if (!row().plan.is_dense && !is_narrow()) return stream_any_dtype<kSparse>();
  if (!row().plan.is_dense && !row().plan.has_edits && !has_masks() && !row().plan.sums_kept_moment)
    return stream_narrow();
  stream<kDense, float>();
}
