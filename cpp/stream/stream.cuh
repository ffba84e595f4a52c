// The routine that streams each kind of row, where the kernel's own body does not.

template <Adjustments kAdjustments, class T>
DEVICE_CALL void stream() {
  const bool alone = kAdjustments > kNone && row().plan.streams_alone;
  const Share share = alone ? Share::of(0, 1, row().span) : Share::of(Cluster().rank, Cluster().size, row().span);
  const Span span = row().span;
  const Streamer streamer = Streamer::of(shared_launch());
  const auto load = [&](u32 index) {
    if constexpr (kAdjustments != kDense) {
      return Chunk<T>::load(row().logits, index, span, streamer);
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
  if (share.first < span.end_chunk()) stream_from<kAdjustments>(load(share.first), share, span.end_chunk(), load);
}

template <Adjustments kAdjustments>
DEVICE void stream_any_dtype() {
  with_dtype(row().dtype, [](auto zero) { stream<kAdjustments, decltype(zero)>(); });
}

// Streams this block's share of the row.
DEVICE void stream_row() {
  __syncthreads();  // for the edits; it also shows the compiler that the warps are whole
  if (!row().plan.adjusted) return stream_any_dtype<kNone>();
  if (!row().plan.is_dense && !is_narrow()) return stream_any_dtype<kSparse>();
  if (!row().plan.is_dense && !row().plan.has_edits && !has_masks() && !row().plan.sums_kept_moment)
    return stream_narrow();
  stream<kDense, float>();
}

// A second pass by the first block alone, after change() has altered the row's adjustments from thread 0.
template <class Change>
DEVICE void stream_again(Change change) {
  update_shared([&] { change(), row().plan.adjusted = row().plan.streams_alone = true, row().tops[kAdjusted] = 0; });
  if (row().plan.has_edits) build_edits();
  stream_row();
  __syncthreads();
}
