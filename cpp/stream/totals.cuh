// What holds for the row as a whole: whether it is bad, and the sums that its softmax needs.

// Calls visit(summary, index) for this lane's share of the chunks, four at a time.
template <class Visit>
DEVICE void for_summaries(Visit visit, View view = kAdjusted) {
  const u32 end = row().span.end_chunk();
#pragma unroll 1
  for (u32 first = row().span.first_chunk() + lane(); first < end; first += 4 * 32) {
    const uint4* own = reinterpret_cast<const uint4*>(Tables::of_row(view).summaries() + first);
    FOR_UNROLLED (i, 4) {
      uint4 regs{};
      if (first + 32 * i < end) regs = own[32 * i];
      visit(ChunkSummary{regs.x, regs.y, __uint_as_float(regs.z), __uint_as_float(regs.w)}, first + 32 * i);
    }
  }
}

// A chunk past the end has a sum of 0, which the clamp keeps from becoming NaN.
DEVICE float weight_of(ChunkSummary chunk, Softmax softmax) {
  return chunk.sum * softmax.weight(unordered(max(chunk.top, kOrderedLowest)));
}

// A chunk's moment, from weights relative to its own top to those of the row.
DEVICE float rescaled_moment(float moment, float sum, u32 top, Softmax softmax) {
  return Sums{sum, moment}.lowered_by(softmax.bits(unordered(max(top, kOrderedLowest)))).moment;
}

// These two are for one warp each.
DEVICE void sum_whole_mass() {
  const Softmax softmax = row().softmax();
  Mass mass = 0, moment = 0;
  for_summaries([&](ChunkSummary chunk, u32) { mass += to_mass(weight_of(chunk, softmax)); });
  mass = Sum::in_warp(mass);
  if (lane() == 0) row().whole_mass = mass, row().top_p_total = top_p_weighs_row() ? mass : 0;
  if (lane() == 0 && row().score_flags & Score::ADJUSTED)  // it takes the raw row's place in the scores
    row().raw = {softmax.top, softmax.inverse_temperature, logf(from_mass(mass))};
  if (LIKELY(!row().plan.sums_kept_moment)) return;
  for_summaries([&](ChunkSummary chunk, u32 index) {
    if (chunk.top)
      moment += to_mass(-rescaled_moment(Tables::of_row().moments()[index].x, chunk.sum, chunk.top, softmax));
  });
  moment = Sum::in_warp(moment);
  if (lane() == 0) row().whole_moment = moment;
}

DEVICE void sum_raw_softmax(u32 raw_top) {
  Softmax softmax = below(raw_top, row().raw_inverse_temperature);
  const bool has_moments = row().plan.sums_moment;
  float sum = 0, moment = 0;
  for_summaries([&](ChunkSummary chunk, u32 index) {
    const float bits = softmax.bits(unordered(max(chunk.raw_top, kOrderedLowest)));
    sum += chunk.raw_sum * fast_exp2(bits);
    if (has_moments && chunk.raw_top)
      moment += rescaled_moment(Tables::of_row().moments()[index].y, chunk.raw_sum, chunk.raw_top, softmax);
  });
  sum = fmaxf(Sum::in_warp(sum), 1.f);  // 0 only for a row that is all -inf
  softmax.log_sum = fast_log(sum);
  const float entropy = has_moments ? softmax.log_sum - __fdividef(Sum::in_warp(moment) * kLn2, sum) : 0;
  if (lane() == 0) row().raw = softmax, row().raw_entropy = entropy;
}

// Why the streamed row can give no token, or 0.
DEVICE int streamed_error() {
  const u32 top = row().tops[kAdjusted], raw_top = row().tops[kRaw];
  const bool not_finite = (top >= kOrderedInfinity) | (row().error != 0);
  return raw_top >= kOrderedInfinity ? RowError::RAW_NOT_FINITE
         : not_finite                ? RowError::ADJUSTED_NOT_FINITE
         : top < kOrderedLowest      ? RowError::NOTHING_LEFT
                                     : 0;
}

// Adds up the chunks' sums, which `row()` has after the next barrier.
DEVICE void sum_chunks() {
  if (row().plan.sums_kept && is_warp(kWarps - 1)) sum_whole_mass();
  if (row().plan.sums_raw && is_warp(kWarps - 2)) sum_raw_softmax(row().tops[kRaw]);
}

// The softmax of some other row, by a pass of this block alone. A NaN in the row gives a NaN sum.
DEVICE_CALL Softmax softmax_by_pass(const char* logits, int dtype, Span span, float inverse_temperature) {
  Softmax mine{-FLT_MAX, inverse_temperature, 0};
  float sum = 0;
#pragma unroll 1
  for (int first = threadIdx.x * kVector; first < span.end; first += kThreads * kVector) {
    if (first + 4 * kThreads * kVector < span.end)
      prefetch(logits + (first + 4 * kThreads * kVector) * bytes_of(dtype));
    const Floats values = load_floats(logits, dtype, first, span);
    const float before = mine.top;
    mine.top = fmaxf(before, values.top());
    sum *= mine.weight(before);
    FOR_UNROLLED (i, kVector) sum += mine.weight(values[i]);
  }
  Softmax all{unordered(block_reduce<Max>(ordered(mine.top))), inverse_temperature, 0};
  all.log_sum = logf(max_or_nan(block_reduce<Sum>(sum * all.weight(mine.top)), 1.f));
  return all;
}
