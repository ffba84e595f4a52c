// The routine that streams each kind of row, where the kernel's own body does not.

template <Adjustments kAdjustments, class T>
DEVICE_CALL void stream() {
  const Share share = Share::of_row();
  const auto load = [](u32 index) {
    return Chunk<T>::load(row().logits, index, row().span, Streamer::of(shared_launch()));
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
  stream_dense();
}
