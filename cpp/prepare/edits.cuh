// Bias, penalties and bans: the few tokens that they touch, and each one's final logit.
//
// Idea:      mark the touched tokens in a bitmap. Counting bits then gives each a dense index, which serves as a
//            perfect hash for counting the history, and later for finding a token's value.
// Invariant: all of it is derived from the slot's tokens in each step, so drafts and beams need nothing more.
// Cost:      two walks over the history, and one scattered read for each distinct token.
#pragma once

#include "prepare/reader.cuh"
#include "row/workspace.cuh"

namespace trt_sampler {

// Calls touch(id, tally) for each reason that a token has to be edited. The id may lie outside the span.
template <class Touch>
DEVICE void for_each_reason(Touch touch) {
  for_each_feature<Trait::kEdits>(row().header.flags, [&](const auto& feature, u32) { feature.mark(touch); });
}

// An edit's final value, from its biased logit. It holds a copy of the parameters, so that they stay in registers.
struct EditValue {
  struct alignas(8) {
    Header header;
    char parameters[kParametersEnd - sizeof(Header)];
  } copy;
  bool masks = has_masks();

  DEVICE EditValue() : copy(reinterpret_cast<const decltype(copy)&>(row())) {}

  DEVICE float operator()(u32 id, float value, u32 tally) {
    for_each_feature<Trait::kPenalizes>(
        copy.header.flags, [&](const auto& feature, u32) { value = feature.penalize(id, value, tally); }, &copy);
    if (!(value < INFINITY)) atomicMax(&row().error, RowError::ADJUSTED_NOT_FINITE);
    return tally & kBanned || (masks && is_masked(id)) ? -INFINITY : value;
  }
};

// Gives each group of four strips its run of indices, in no particular order. Returns how many edits there are.
DEVICE int index_edits(Tables tables) {
  const auto count = [](uint4 bits) { return __popc(bits.x) + __popc(bits.y) + __popc(bits.z) + __popc(bits.w); };
  const uint4* groups = reinterpret_cast<const uint4*>(tables.edited());
  const u32 num_groups = tables.chunks * kStripsPerChunk / 4;
#pragma unroll 1
  for (u32 first = warp() * 64; first < num_groups; first += 2 * kThreads) {
    const u32 group = first + 2 * lane();
    const bool exists = group < num_groups;
    const int even = exists ? count(groups[group]) : 0, odd = exists ? count(groups[group + 1]) : 0;
    const int through = warp_inclusive_sum(static_cast<u32>(even + odd));
    const u32 end = through + __shfl_sync(kAllLanes, lane() == 31 ? atomicAdd(&row().num_edits, through) : 0, 31);
    if (exists) reinterpret_cast<uint2*>(tables.first_edit())[group / 2] = {end - odd - even, end - odd};
  }
  __syncthreads();
  return row().num_edits;
}

// `tallies` must be zero. Each of `values` holds its token's id until the value is known.
template <bool kInLease>
DEVICE void fill_edits(Tables tables, int count, float* values, u32* tallies) {
  const Reader raw(kRaw);
  for_each_reason([=, span = raw.span](u32 id, u32 tally) {
    if (!span.holds(id)) return;
    const u32 index = edit_index(tables, id);
    u32* mine = (kInLease ? tallies : scratch().tallies) + index;
    if (!(tally == kCounted ? atomicAdd(mine, tally) : atomicOr(mine, tally))) values[index] = __uint_as_float(id);
  });
  __syncthreads();

  EditValue final_value;
  const bool is_dense = row().plan.is_dense || is_narrow();
  const auto unedited = [&](u32 id) { return is_dense ? dense_value(id) : load_float(raw.logits, raw.dtype, id); };
#pragma unroll 1
  for (int first = threadIdx.x; first < count; first += kBatch * kThreads) {
    u32 tally[kBatch], id[kBatch];
    float value[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      tally[i] = first + i * kThreads < count ? tallies[first + i * kThreads] : kBiased;
      id[i] = tally[i] & kBiased ? raw.span.begin : __float_as_uint(values[first + i * kThreads]);
    }
    if (!is_dense && raw.dtype == kBfloat16) {  // with no branch between the loads, all are in flight at once
#pragma unroll
      for (int i = 0; i < kBatch; ++i) value[i] = load_float(raw.logits, kBfloat16, id[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) value[i] = unedited(id[i]);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      if (!(tally[i] & kBiased)) values[first + i * kThreads] = final_value(id[i], value[i], tally[i]);
  }
  if (!has<LogitBias>()) return;
  parameters<LogitBias>().for_own([&](u32 id, float bias) {
    if (!raw.span.holds(id)) return;
    const u32 index = edit_index(tables, id);
    values[index] = final_value(id, unedited(id) + bias, tallies[index]);
  });
}

// DRY goes by each token's longest repeat, for which the tallies have room only now.
DEVICE_CALL void penalize_repeats(int count, u32* tallies) {
  __syncthreads();  // the tallies have been read
#pragma unroll 1
  for (int index = threadIdx.x; index < count; index += kThreads) tallies[index] = 0;
  __syncthreads();
  parameters<Dry>().for_each([=](u32 id, int repeat) {
    if (row().span.holds(id)) atomicMax(tallies + edit_index(Tables::of_row(), id), repeat);
  });
  __syncthreads();
  float* values = row().edit_values;
#pragma unroll 1
  for (int index = threadIdx.x; index < count; index += kThreads)
    if (tallies[index]) values[index] = parameters<Dry>().after_repeat(values[index], tallies[index]);
}

DEVICE_CALL void fill_edits_in_lease(const Launch& launch, int count) {
  if (threadIdx.x == 0) {
    if (!row().lease) take_lease(launch);
    row().edit_values = reinterpret_cast<float*>(row().lease + (kTablesSpill ? Tables::bytes(row().num_chunks) : 0));
  }
  __syncthreads();
  u32* tallies = reinterpret_cast<u32*>(row().edit_values) + launch.workspace.max_edits;
#pragma unroll 1
  for (int index = threadIdx.x; index < count; index += kThreads) tallies[index] = 0;
  __syncthreads();
  fill_edits<true>(Tables::of_row(), count, row().edit_values, tallies);
  if (has<Dry>()) penalize_repeats(count, tallies);
}

// A barrier must follow.
DEVICE_CALL void build_edits(const Launch& launch) {
  const Tables tables = Tables::of_row();
  const int shared_edits = launch.workspace.shared_edits;
  float* values = reinterpret_cast<float*>(sized_memory()) + (kTablesSpill ? 0 : Tables::bytes(tables.chunks) / 4);
#pragma unroll 1
  for (int i = threadIdx.x; i < tables.chunks * kStripsPerChunk / 4; i += kThreads)
    reinterpret_cast<uint4*>(tables.edited())[i] = {};
#pragma unroll
  for (int i = 0; i < kMaxSharedEdits / 4; i += kThreads)
    reinterpret_cast<uint4*>(scratch().tallies)[i + threadIdx.x] = {};
  if (threadIdx.x == 0) row().edit_values = values, row().num_edits = 0;
  __syncthreads();
  for_each_reason([=, span = row().span](u32 id, u32) {
    if (span.holds(id)) atomicOr(tables.edited() + id / kStrip, 1u << id % kStrip);
  });
  __syncthreads();
  const int count = index_edits(tables);
  if (!count) return;
  if (count > shared_edits) return fill_edits_in_lease(launch, count);
  fill_edits<false>(tables, count, values, scratch().tallies);
  if (has<Dry>()) penalize_repeats(count, scratch().tallies);
}

}  // namespace trt_sampler
