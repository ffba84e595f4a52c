// Reading a row as the draw sees it: with its edits, masks and other adjustments.

// A drafter's narrow row reads as if it were widened with -inf. Only the adjusted view of it can be read.
DEVICE float raw_value(u32 id) {
  if (!is_narrow()) return load_float(row().logits, row().dtype, id);
  const int column = __ldg(shared_launch().narrow.columns + id);
  return column >= 0 ? load_float(row().logits, row().dtype, column) : -INFINITY;
}

DEVICE Floats raw_values(u32 first) {
  if (!is_narrow()) return load_floats(row().logits, row().dtype, first, row().span);
  const Floats columns =
      Floats::load(reinterpret_cast<const float*>(shared_launch().narrow.columns), first, row().span);
  Floats values;
  with_dtype(row().dtype, [&](auto zero) {
    FOR_UNROLLED (i, kVector) {
      const int column = columns.regs[i];  // -inf, past the span, is negative too
      values.set(
          i, column >= 0 ? float(__ldg(reinterpret_cast<const decltype(zero)*>(row().logits) + column)) : -INFINITY);
    }
  });
  return values;
}

DEVICE float as_logprob(float logit) { return logit - row().shift_top - row().shift_log; }

// An engine's processed row has its biases in it.
DEVICE float as_processed(float value) { return is_engine(shared_launch()) ? finite_bias(value) : value; }

// The adjustments that touch every token: a processor's row, a beam's shift and the embedding bias.
DEVICE float dense_value(u32 id) {
  float value = row().processed ? as_processed(__ldg(row().processed + id)) : raw_value(id);
  if (row().plan.shifted) value = as_logprob(value);
  return has<EmbeddingBias>() ? parameters<EmbeddingBias>().add_to(value, id) : value;
}

DEVICE Floats dense_values(Floats values, u32 first) {
  if (row().processed) {
    values = Floats::load(row().processed, first, row().span);
    FOR_UNROLLED (i, kVector) values.set(i, as_processed(values[i]));
  }
  if (row().plan.shifted) {
    FOR_UNROLLED (i, kVector) values.set(i, as_logprob(values[i]));
  }
  return has<EmbeddingBias>() ? parameters<EmbeddingBias>().add_to(values, first) : values;
}

DEVICE bool has_masks() {
  return reinterpret_cast<uintptr_t>(row().bitmask) | reinterpret_cast<uintptr_t>(row().allowed);
}

// What the masks say about a strip. Other loads can start before banned() waits for these.
struct Masks {
  u32 grammar = ~0u, allowed = ~0u;

  static DEVICE Masks of(u32 strip) {
    const bool exists = strip * kStrip < row().span.end;
    return {exists && row().bitmask ? __ldg(row().bitmask + strip) : ~0u,
            exists && row().allowed ? __ldg(row().allowed + strip) : ~0u};
  }
  DEVICE u32 banned() const { return ~(grammar & allowed); }
};

DEVICE bool is_masked(u32 id) { return Masks::of(id / kStrip).banned() >> id % kStrip & 1; }

DEVICE bool bans_unedited() { return row().header.flags & (kFlag<AllowedIds> | kFlag<Forced>); }

DEVICE_CALL Floats unusual_values(u32 first, View view) {
  const Floats values = raw_values(first);
  return view == kAdjusted && row().plan.is_dense ? dense_values(values, first) : values;
}

// The logits with no more than the dense adjustments. Only the usual ones are read without a call.
DEVICE Floats unedited_values(u32 first, View view) {
  const Span span = row().span;
  const char* logits = row().logits;
  if (UNLIKELY(!is_regular(logits, span) | (row().dtype == kFloat16) | is_narrow() |
               (view == kAdjusted & row().plan.is_dense)))
    return unusual_values(first, view);
  if (row().dtype == kFloat32) return Floats::load_regular(reinterpret_cast<const float*>(logits), first, span);
  return Vector<__nv_bfloat16>::load_regular(reinterpret_cast<const __nv_bfloat16*>(logits), first, span).widened();
}

// Gives the values to the tokens that are edited or have a count, and applies the ceiling.
DEVICE_CALL Floats finish_values(Floats values, u32 first, u32 edited, float least) {
  if (edited && row().edit_values) {
    const float* edit = row().edit_values + edit_index(Tables::of_row(), first);
    FOR_UNROLLED (i, kVector)
      if (edited >> i & 1) values.set(i, *edit++);
  }
  if (row().plan.looks_up_counts) {
    const CountLookup lookup;
    u32 bits = values.at_least(lookup.penalties.only_lowers() ? least : -FLT_MAX) & ~edited;
    if (UNLIKELY(__popc(bits) > 2)) bits &= lookup.may_count<1>([&](int) { return first; });
#pragma unroll 1
    for (; bits; bits &= bits - 1) {
      const u32 index = __ffs(bits) - 1;
      const float value = lookup(values.at(index), first + index);
      FOR_UNROLLED (i, kVector) values.set(i, i == index ? value : values[i]);
    }
  }
  return UNLIKELY(row().ceiling) ? values.without(values.reaching(row().ceiling + 1, first)) : values;
}

// A logit below `least`, which must be finite, may come out as any value below it. Masks and bans need no call.
DEVICE Floats adjusted_values_inline(u32 first, float least) {
  const Masks masks = Masks::of(first / kStrip);
  Floats values = unedited_values(first, kAdjusted);
  const u32 edited = row().plan.has_edits ? edited_bits(first) : 0;
  values = values.without(bans_unedited() ? ~0u : masks.banned() >> first % kStrip | edited);
  const bool is_done = !(edited && row().edit_values) & !row().plan.looks_up_counts & !row().plan.has_ceiling;
  return is_done ? values : finish_values(values, first, edited, least);
}
DEVICE_CALL Floats adjusted_values(u32 first, float least) { return adjusted_values_inline(first, least); }

DEVICE_CALL float adjusted_value(u32 id) {
  float value = -INFINITY;
  if (row().plan.has_edits && edited_bits(id) >> id % kVector & 1) {
    if (row().edit_values) value = row().edit_values[edit_index(Tables::of_row(), id)];
  } else if (!is_masked(id) && !bans_unedited()) {
    value = row().plan.is_dense ? dense_value(id) : raw_value(id);
    if (row().plan.looks_up_counts) value = CountLookup{}(value, id);
  }
  return row().ceiling && make_key(value, id) > row().ceiling ? -INFINITY : value;
}

// One view of the row, with what reading it takes held in registers.
struct Reader {
  const char* logits = row().logits;
  Span span = row().span;
  int dtype = row().dtype;
  bool adjusts;

  DEVICE explicit Reader(View view) : adjusts((view == kAdjusted) & is_adjusted()) {}

  DEVICE float operator[](u32 id) const {
    return !span.holds(id) ? -INFINITY : UNLIKELY(adjusts) ? adjusted_value(id) : load_float(logits, dtype, id);
  }

  // See adjusted_values_inline() for `least`.
  DEVICE Floats eight(u32 first, float least = -FLT_MAX) const {
    return adjusts ? adjusted_values(first, least) : unedited_values(first, kRaw);
  }

  DEVICE const __nv_bfloat16* packed() const { return reinterpret_cast<const __nv_bfloat16*>(logits); }

  DEVICE void prefetch_strip(u32 strip) const {
    if (span.holds(strip * kStrip) && !is_narrow()) prefetch(logits + strip * kStrip * bytes_of(dtype));
    if (!adjusts) return;
    if (row().plan.looks_up_counts) CountLookup{}.prefetch_from(strip * kStrip);
    if (!row().plan.is_dense || !span.holds(strip * kStrip)) return;
    if (row().processed) prefetch(row().processed + strip * kStrip);
    if (has<EmbeddingBias>()) prefetch(parameters<EmbeddingBias>().embedding_bias + strip * kStrip);
  }

  // A bit for each of these eight raw logits that is `least` or more, which must be finite.
  DEVICE u32 at_least(u32 first, float least) const {
    return with_vector(logits, dtype, first, span, [&](const auto& vector) { return vector.at_least(least); });
  }
};

DEVICE float value_at(View view, u32 id) { return Reader(view)[id]; }
