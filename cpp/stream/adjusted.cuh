// The pass over a row that something adjusts, which fills the tables of both views.
//
// Idea: the tokens that are masked, edited or have a count drop out of a chunk. Once its registers are free, those that
//       have a value come back in one by one. So a lane keeps its sums relative to the greatest logit that it has seen.

// What a lane knows about a chunk in one view: the maximum of its own strip, and the sums of any of the tokens.
struct Running {
  float best;
  Softmax softmax;
  Sums sums{};

  template <class T>
  static DEVICE Running of(const Chunk<T>& chunk, float inverse_temperature, bool with_sum, bool with_moment) {
    Running all{own_strip_top(chunk), {-FLT_MAX, inverse_temperature}};
    if (with_sum) {
      all.softmax = below(Max::in_warp(ordered(all.best)), inverse_temperature);
      all.sums = lane_sums(chunk, all.softmax, with_moment);
    }
    return all;
  }

  DEVICE void raise_top(float top) {
    const float before = softmax.top;
    softmax.top = fmaxf(before, top);
    sums = sums.lowered_by(softmax.bits(before));
  }

  DEVICE void add(float value) {
    if (UNLIKELY(value > softmax.top)) raise_top(value);
    const float bits = softmax.bits(value);
    sums.weight += fast_exp2(bits), sums.moment += moment_of(bits);
  }

  DEVICE void add(const Floats& values, bool with_moment) {
    raise_top(values.top());
    sums.weight += values.sum([&](float value) { return softmax.weight(value); });
    if (UNLIKELY(with_moment)) sums.moment += values.sum([&](float value) { return moment_of(softmax.bits(value)); });
  }

  DEVICE float total(u32 chunk_top, bool with_moment, float& moment) {
    raise_top(unordered(chunk_top));
    return sums.total(with_moment, moment);
  }
};

// Brings the edits of the lane's strip into a chunk, and writes its tables.
DEVICE void finish_chunk(u32 index, u32 strip, Running raw, Running adjusted) {
  const Plan plan = row().plan;
  const Tables tables = Tables::of_row();
  if (const int count = plan.has_edits && row().edit_values ? __popc(tables.edited()[strip]) : 0) {
    const float* edits = row().edit_values + first_edit_of(tables, strip);
#pragma unroll 1
    for (int at = 0; at < count; ++at) adjusted.best = max_or_nan(adjusted.best, edits[at]), adjusted.add(edits[at]);
  }
  const u32 top = ordered(adjusted.best), raw_top = ordered(raw.best);
  ChunkSummary summary{Max::in_warp(top), Max::in_warp(raw_top)};
  if (plan.sums_kept) summary.sum = adjusted.total(summary.top, plan.sums_kept_moment, tables.moments()[index].x);
  if (plan.sums_raw) summary.raw_sum = raw.total(summary.raw_top, plan.sums_moment, tables.moments()[index].y);
  tables.best(kAdjusted)[strip] = top >> 16, tables.best(kRaw)[strip] = raw_top >> 16;
  if (lane() == 0) tables.summaries()[index] = summary;
  if (lane() < 2) atomicMax(&row().tops[lane()], lane() == kRaw ? summary.raw_top : summary.top);
  if (plan.has_noise_bounds)
    tables.bounds(true)[strip] = strip_bound(row().noise(row().purpose), strip, top, summary.top);
}

// The bits of a lane's own strip that are masked or edited, and those of one of its vectors.
DEVICE u32 set_apart_in(u32 strip, Masks masks) {
  return bans_unedited() ? ~0u : (row().plan.has_edits ? Tables::of_row().edited()[strip] : 0) | masks.banned();
}
DEVICE u32 of_vector(u32 strip_bits, int vector) {
  return __shfl_sync(kAllLanes, strip_bits, vector, 4) >> lane() % 4 * kVector;
}

DEVICE u32 id_in(u32 chunk, u32 at) { return first_id_in(chunk, at / kVector) + at % kVector; }

// The lane's tokens in a chunk that may have a count, with a byte for each of its vectors. It also starts the loads of
// the warp's next chunk.
DEVICE_CALL u32 find_counted(u32 index) {
  const CountLookup lookup;
  const u32 next = (index + Share::of_row().stride) * kStripsPerChunk + lane();
  Reader(kRaw).prefetch_strip(next), lookup.prefetch_from(next * kStrip);
  u32 bits = bans_unedited() ? 0 : lookup.may_count<kVectorsPerLane>([&](int v) { return first_id_in(index, v); });
  if (UNLIKELY(!row().span.surrounds(index * kChunk, kChunk))) {
#pragma unroll 1
    for (u32 left = bits; left; left &= left - 1)
      if (!row().span.holds(id_in(index, __ffs(left) - 1))) bits ^= left & -left;
  }
  return bits;
}

// Brings those tokens back. Those that are also set apart count only if they are not finite, which no ban may hide.
template <bool kIsDense>
DEVICE_CALL Running add_counted(Running adjusted, u32 index, u32 counted, u32 set_apart) {
  const CountLookup lookup;
  const Reader raw(kRaw);
  u32 hidden = 0;
  if (uniform(set_apart))
    FOR_UNROLLED (v, kVectorsPerLane) hidden |= (of_vector(set_apart, v) & 0xff) << v * kVector;
  float tops[kVectorsPerLane] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
  CountLookup::Started started{};
  u32 bits = 0;
  const auto start_next = [&] {  // a token's loads fly while the one before is worked out
    const u32 id = id_in(index, 31 - __clz(counted));
    if (counted) started = lookup.start(id), bits = kIsDense ? 0 : load_bits(raw.logits, raw.dtype, id);
  };
#pragma unroll 1
  for (start_next(); counted;) {
    const u32 at = 31 - __clz(counted), id = id_in(index, at);
    const CountLookup::Started own = started;
    float value = kIsDense ? dense_value(id) : from_bits(bits, raw.dtype);
    counted ^= 1 << at, start_next();
    value = lookup.finish(own, value, id);
    if (hidden >> at & 1 && value < INFINITY) value = -INFINITY;
    FOR_UNROLLED (v, kVectorsPerLane) tops[v] = max_or_nan(tops[v], at / kVector == v ? value : -INFINITY);
    adjusted.add(value);
  }
  adjusted.best = max_or_nan(adjusted.best, own_strip_top(float4{tops[0], tops[1], tops[2], tops[3]}));
  return adjusted;
}

template <class T>
DEVICE_CALL void stream_sparse() {
  const Share share = Share::of_row();
#pragma unroll 1
  for (u32 index = share.first; index < row().span.end_chunk(); index += share.stride) {
    const Plan plan = row().plan;
    const u32 strip = own_strip_in(index), counted = UNLIKELY(plan.streams_counts()) ? find_counted(index) : 0;
    const Masks masks = Masks::of(strip);
    Chunk<T> chunk = Chunk<T>::load(row().logits, index, row().span, Streamer::of(shared_launch()));
    const Running raw = Running::of(chunk, row().raw_inverse_temperature, plan.sums_raw, plan.sums_moment);
    const u32 set_apart = set_apart_in(strip, masks);
    FOR_UNROLLED (v, kVectorsPerLane)
      chunk.vectors[v] = chunk.vectors[v].without(of_vector(set_apart, v) | counted >> v * kVector);
    Running adjusted = Running::of(chunk, row().inverse_temperature, plan.sums_kept, plan.sums_kept_moment);
    if (UNLIKELY(uniform(counted))) adjusted = add_counted<false>(adjusted, index, counted, set_apart);
    finish_chunk(index, strip, raw, adjusted);
  }
}

// Where every token is adjusted, that takes most of the registers, so a lane holds one vector at a time.
DEVICE_CALL void stream_dense() {
  const Share share = Share::of_row();
  const Plan plan = row().plan;
  Reader(kAdjusted).prefetch_strip(share.first * kStripsPerChunk + lane());
#pragma unroll 1
  for (u32 index = share.first; index < row().span.end_chunk(); index += share.stride) {
    Reader(kAdjusted).prefetch_strip((index + share.stride) * kStripsPerChunk + lane());
    const u32 strip = own_strip_in(index), counted = plan.streams_counts() ? find_counted(index) : 0;
    const u32 set_apart = set_apart_in(strip, Masks::of(strip));
    Running raw{0, {-FLT_MAX, row().raw_inverse_temperature}}, adjusted{0, {-FLT_MAX, row().inverse_temperature}};
    float4 raw_tops{}, tops{};
#pragma unroll 1
    for (int v = 0; v < kVectorsPerLane; ++v) {
      const u32 first = first_id_in(index, v), bits = of_vector(set_apart, v) | counted >> v * kVector;
      Floats values = raw_values(first);
      raw_tops = {raw_tops.y, raw_tops.z, raw_tops.w, values.top()};
      if (plan.sums_raw) raw.add(values, plan.sums_moment);
      values = dense_values(values, first);
      if (bits & 0xff && (values.top() < INFINITY || bans_unedited())) values = values.without(bits);
      tops = {tops.y, tops.z, tops.w, values.top()};
      if (plan.sums_kept) adjusted.add(values, plan.sums_kept_moment);
    }
    raw.best = own_strip_top(raw_tops), adjusted.best = own_strip_top(tops);
    if (uniform(counted)) adjusted = add_counted<true>(adjusted, index, counted, set_apart);
    finish_chunk(index, strip, raw, adjusted);
  }
}
