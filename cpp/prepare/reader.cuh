// Reading a row as the draw sees it: with its edits, masks and other adjustments.
#pragma once

#include "features/all.cuh"

namespace trt_sampler {

// The edits lie in id order within each four strips, so a token's index follows from the bits before its own.
DEVICE u32 first_edit_of(Tables tables, u32 strip) {
  const uint4 bits = reinterpret_cast<const uint4*>(tables.edited())[strip / 4];
  const u32 in_pair = strip & 1 ? __popc(strip & 2 ? bits.z : bits.x) : 0;
  return tables.first_edit()[strip / 4] + in_pair + (strip & 2 ? __popc(bits.x) + __popc(bits.y) : 0);
}

DEVICE u32 edit_index(Tables tables, u32 id) {
  return first_edit_of(tables, id / kStrip) + __popc(tables.edited()[id / kStrip] & ~(~0u << id % kStrip));
}

DEVICE u32 edited_bits(u32 first) { return reinterpret_cast<const u8*>(Tables::of_row().edited())[first / kVector]; }

DEVICE bool is_narrow() { return is_narrow(shared_launch()); }

// A drafter's narrow row reads as if it were widened with -inf. Only the adjusted view of it can be read.
DEVICE float raw_value(u32 id) {
  if (!is_narrow()) return load_float(row().logits, row().dtype, id);
  const int column = __ldg(shared_launch().narrow.columns + id);
  return column >= 0 ? load_float(row().logits, row().dtype, column) : -INFINITY;
}

DEVICE_CALL Floats gathered_values(u32 first) {
  const Floats columns =
      Floats::load(reinterpret_cast<const float*>(shared_launch().narrow.columns), first, row().span);
  Floats values;
  with_dtype(row().dtype, [&](auto zero) {
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      const int column = columns.regs[i];  // -inf, past the span, is negative too
      values.set(
          i, column >= 0 ? float(__ldg(reinterpret_cast<const decltype(zero)*>(row().logits) + column)) : -INFINITY);
    }
  });
  return values;
}

DEVICE Floats raw_values(u32 first) {
  return is_narrow() ? gathered_values(first) : load_floats(row().logits, row().dtype, first, row().span);
}

DEVICE float as_logprob(float logit) { return logit - row().shift_top - row().shift_log; }

// The adjustments that touch every token: a processor's row, a beam's shift and the embedding bias.
DEVICE float dense_value(u32 id) {
  float value = processed_row() ? __ldg(processed_row() + id) : raw_value(id);
  if (row().plan.shifted) value = as_logprob(value);
  return has<EmbeddingBias>() ? parameters<EmbeddingBias>().add_to(value, id) : value;
}

DEVICE Floats dense_values(Floats values, u32 first) {
  if (processed_row()) values = Floats::load(processed_row(), first, row().span);
  if (row().plan.shifted) {
#pragma unroll
    for (int i = 0; i < kVector; ++i) values.set(i, as_logprob(values[i]));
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

DEVICE bool bans_unedited() { return row().header.flags & (kFlag<AllowedList> | kFlag<Forced>); }

// What an engine's lists and count tables make of the tokens that have no edit.
DEVICE float unedited_by_engine(float value, u32 id) {
  if (bans_unedited()) return -INFINITY;
  return has<CountPenalties>() ? parameters<CountPenalties>().penalize(id, value, 0) : value;
}

DEVICE Floats unedited_by_engine(Floats values, u32 first) {
  if (bans_unedited()) return values.without(0xff);
  return has<CountPenalties>() ? parameters<CountPenalties>().penalize(values, first) : values;
}

DEVICE void prefetch_counts(u32 id) {
  if (has<CountPenalties>()) parameters<CountPenalties>().prefetch_from(id);
}

DEVICE_CALL Floats adjusted_values(u32 first) {
  Floats values = raw_values(first);
  if (row().plan.is_dense) values = dense_values(values, first);
  values = unedited_by_engine(values, first);
  if (has_masks()) values = values.without(masked_bits(first / kStrip) >> first % kStrip);
  const u32 edited = row().plan.has_edits ? edited_bits(first) : 0;
  if (edited) {
    const float* edit = row().edit_values + edit_index(Tables::of_row(), first);
#pragma unroll
    for (int i = 0; i < kVector; ++i)
      if (edited >> i & 1) values.set(i, *edit++);
  }
  return row().ceiling ? values.without(values.reaching(row().ceiling + 1, first)) : values;
}

DEVICE float value_before_ceiling(u32 id) {
  const Tables tables = Tables::of_row();
  if (row().plan.has_edits && tables.edited()[id / kStrip] >> id % kStrip & 1)
    return row().edit_values[edit_index(tables, id)];
  if (is_masked(id)) return -INFINITY;
  return unedited_by_engine(UNLIKELY(row().plan.is_dense) ? dense_value(id) : raw_value(id), id);
}

DEVICE float adjusted_value(u32 id) {
  const float value = value_before_ceiling(id);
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
  DEVICE Floats eight(u32 first) const {
    return adjusts ? adjusted_values(first) : load_floats(logits, dtype, first, span);
  }

  // Calls visit(vector, i) for the vector at first_of(i), for each i below 4. It may skip one that is past the span.
  template <class FirstOf, class Visit>
  DEVICE void for_four(FirstOf first_of, Visit visit) const {
    if (!adjusts && dtype == kBfloat16 && is_regular(logits, span)) {
      Vector<__nv_bfloat16> vectors[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        vectors[i] =
            Vector<__nv_bfloat16>::load_regular(reinterpret_cast<const __nv_bfloat16*>(logits), first_of(i), span);
#pragma unroll
      for (int i = 0; i < 4; ++i) visit(vectors[i], i);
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

DEVICE_CALL float value_at(View view, u32 id) { return Reader(view)[id]; }

}  // namespace trt_sampler
