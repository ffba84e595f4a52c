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
DEVICE float as_processed(float value) { return is_mode<Mode::ENGINE>(shared_launch()) ? finite_bias(value) : value; }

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

// Bit i says whether the masks ban token 32 * strip + i.
DEVICE u32 masked_bits(u32 strip) {
  if (!has_masks() || strip * kStrip >= row().span.end) return 0;
  return ~((row().bitmask ? __ldg(row().bitmask + strip) : ~0u) & (row().allowed ? __ldg(row().allowed + strip) : ~0u));
}

DEVICE bool is_masked(u32 id) { return masked_bits(id / kStrip) >> id % kStrip & 1; }

DEVICE bool bans_unedited() { return row().header.flags & (kFlag<AllowedIds> | kFlag<Forced>); }

// What a list of allowed ids, a forced token and a table of counts make of the tokens that have no edit.
DEVICE float without_edit(float value, u32 id) {
  if (bans_unedited()) return -INFINITY;
  return row().plan.looks_up_counts ? parameters<Penalties>().by_counts(value, id) : value;
}

DEVICE Floats without_edit(Floats values, u32 first) {
  if (bans_unedited()) return values.without(0xff);
  return row().plan.looks_up_counts ? parameters<Penalties>().by_counts(values, first) : values;
}

DEVICE void prefetch_counts(u32 id) {
  if (row().plan.looks_up_counts) parameters<Penalties>().prefetch_from(id);
}

DEVICE_CALL Floats adjusted_values(u32 first) {
  Floats values = raw_values(first);
  if (row().plan.is_dense) values = dense_values(values, first);
  values = without_edit(values, first);
  if (has_masks()) values = values.without(masked_bits(first / kStrip) >> first % kStrip);
  const u32 edited = row().plan.has_edits ? edited_bits(first) : 0;
  if (edited) {
    const float* edit = row().edit_values + edit_index(Tables::of_row(), first);
    FOR_UNROLLED (i, kVector)
      if (edited >> i & 1) values.set(i, *edit++);
  }
  return row().ceiling ? values.without(values.reaching(row().ceiling + 1, first)) : values;
}

DEVICE_CALL float unedited_value(u32 id) {
  return without_edit(row().plan.is_dense ? dense_value(id) : raw_value(id), id);
}

DEVICE float under_ceiling(float value, u32 id) {
  return row().ceiling && make_key(value, id) > row().ceiling ? -INFINITY : value;
}

DEVICE float adjusted_value(u32 id) {
  const Tables tables = Tables::of_row();
  const bool is_raw = !(row().plan.is_dense || row().plan.looks_up_counts || bans_unedited() || is_narrow());
  if (row().plan.has_edits && tables.edited()[id / kStrip] >> id % kStrip & 1)
    return under_ceiling(row().edit_values[edit_index(tables, id)], id);
  if (is_masked(id)) return -INFINITY;
  return under_ceiling(is_raw ? load_float(row().logits, row().dtype, id) : unedited_value(id), id);
}

// The same for a row that was streamed as it is.
DEVICE float lazily_adjusted_value(u32 id) {
  const float value = load_float(row().logits, row().dtype, id);
  return under_ceiling(row().plan.looks_up_counts ? parameters<Penalties>().by_counts(value, id) : value, id);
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
  DEVICE Floats eight(u32 first) const {
    return adjusts ? adjusted_values(first) : load_floats(logits, dtype, first, span);
  }

  // Calls visit(vector, i) for the vector at first_of(i), for each i below 4. It may skip one that is past the span.
  template <class FirstOf, class Visit>
  DEVICE void for_four(FirstOf first_of, Visit visit) const {
    if (!adjusts && dtype == kBfloat16 && is_regular(logits, span)) {
      Vector<__nv_bfloat16> vectors[4];
      FOR_UNROLLED (i, 4)
        vectors[i] =
            Vector<__nv_bfloat16>::load_regular(reinterpret_cast<const __nv_bfloat16*>(logits), first_of(i), span);
      FOR_UNROLLED (i, 4) visit(vectors[i], i);
    } else {
#pragma unroll 1
      for (int i = 0; i < 4; ++i)
        if (first_of(i) < span.end) visit(eight(first_of(i)), i);
    }
  }

  DEVICE void prefetch_strip(u32 strip) const {
    if (span.holds(strip * kStrip) && !is_narrow()) prefetch(logits + strip * kStrip * bytes_of(dtype));
    if (adjusts) prefetch_counts(strip * kStrip);
  }

  // A bit for each of these eight that may be `least` or more, which must be finite.
  DEVICE u32 may_reach(u32 first, float least) const {
    if (UNLIKELY(adjusts && row().plan.is_dense | is_narrow())) return adjusted_values(first).at_least(least);
    const u32 bits =
        with_vector(logits, dtype, first, span, [&](const auto& vector) { return vector.at_least(least); });
    return UNLIKELY(adjusts && row().plan.has_edits) ? bits | edited_bits(first) : bits;
  }
};

DEVICE_CALL float adjusted_value_at(u32 id) { return Reader(kAdjusted)[id]; }
DEVICE float value_at(View view, u32 id) { return Reader(view).adjusts ? adjusted_value_at(id) : Reader(kRaw)[id]; }
