// The routine that streams each kind of row, where the kernel's own body does not.

template <class T>
DEVICE_CALL void stream_unadjusted() {
  const Share share = Share::of_row();
  const auto load = [](u32 index) {
    return Chunk<T>::load(row().logits, index, row().span, Streamer::of(shared_launch()));
  };
  const u32 end = row().span.end_chunk();
  if (share.first < end) stream_from<false>(load(share.first), share, end, load);
}

// Streams this block's share of the row. kAgain promises that the row is adjusted.
template <bool kAgain = false>
DEVICE void stream_row() {
  if (row().plan.adjusted && row().plan.has_edits) build_edits();
  __syncthreads();  // for the edits; it also shows the compiler that the warps are whole
  const Plan plan = row().plan;
  if (!kAgain && !plan.adjusted) return with_dtype(row().dtype, [](auto zero) { stream_unadjusted<decltype(zero)>(); });
  if (!plan.is_dense && !is_narrow())
    return with_dtype(row().dtype, [](auto zero) { stream_sparse<decltype(zero)>(); });
  const bool is_only_narrow = !(plan.is_dense | plan.has_edits | plan.streams_counts() | plan.sums_kept_moment);
  is_only_narrow && !has_masks() ? stream_narrow() : stream_dense();
}
