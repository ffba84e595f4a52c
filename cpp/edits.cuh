// Bias, penalties and bans: the few tokens that they touch, and each one's final logit.
//
// Idea:      mark the touched tokens in a bitmap. Counting bits then gives each a dense index, which serves as a
//            perfect hash for counting the history, and later for finding a token's value.
// Invariant: all of it is derived from the slot's tokens in each step, so drafts and beams need nothing more.
// Cost:      two walks over the history, and one scattered read for each distinct token.
#pragma once

#include "logits.cuh"
#include "record.cuh"

namespace trt_sampler {

// An edit's tally: how often the token counts towards presence and frequency, and these flags.
constexpr u32 kCounted = 1, kCountMask = (1u << 28) - 1, kSeen = 1u << 28, kBiased = 1u << 29, kBanned = 1u << 30;
constexpr int kBatch = 4;  // independent loads in flight a thread

DEVICE bool repeats_ngram(int position) {
  for (int back = 1; back < row.header.ngram; ++back)
    if (token_at(position - back) != token_at(row.position - back)) return false;
  return true;
}

// Calls touch(id, tally) for each reason that a token of the span has to be edited.
template <class Touch>
DEVICE void for_each_reason(Touch touch_any) {
  const Header& header = row.header;
  const Span span = row.span;
  const int end = row.position;
  const auto touch = [&](int id, u32 tally) {
    if (span.holds(id)) touch_any(id, tally);
  };
  if (header.flags & Flag::PENALTIES) {
    const int count_from = header.count_from;
    for (int first = header.repetition_from + threadIdx.x; first < end; first += kBatch * kThreads) {
      int ids[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) ids[i] = first + i * kThreads < end ? token_at(first + i * kThreads) : -1;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) touch(ids[i], first + i * kThreads >= count_from ? kCounted : kSeen);
    }
  }
  for (int index = threadIdx.x; index < header.num_biases; index += kThreads)
    touch(__ldg(row.record + header.biases_at + 2 * index), kBiased);
  if (header.ngram)
    for (int position = header.ngram - 1 + threadIdx.x; position < end; position += kThreads)
      if (repeats_ngram(position)) touch(token_at(position), kBanned);
  if (header.flags & Flag::BAD_WORDS || end < header.min_length)
    for (int index = threadIdx.x; index < header.num_words; index += kThreads) {
      const Word word = Word::at(index);
      const bool bans = word.kind == WordKind::BAD || (index < header.num_endings && end < header.min_length);
      if (bans && word.is_due()) touch(word.last, kBanned);
    }
}

// Each operation rounds by itself, as the reference's do.
DEVICE float edited_value(int id, float value, u32 tally) {
  const Header& header = row.header;
  if (tally & (kSeen | kCountMask))
    value = value > 0 ? __fdiv_rn(value, header.repetition_penalty) : __fmul_rn(value, header.repetition_penalty);
  if (tally & kCountMask)
    value = __fsub_rn(value, __fmul_rn(tally & kCountMask, header.frequency_penalty)) - header.presence_penalty;
  if (!(value < INFINITY)) atomicMax(&row.error, RowError::ADJUSTED_NOT_FINITE);
  return tally & kBanned || !is_allowed(id) ? -INFINITY : value;
}

// Gives each group of four strips its run of indices, in no particular order. Returns how many edits there are.
DEVICE int index_edits(int groups) {
  for (int first = warp() * 32; first < groups; first += kThreads) {
    const int group = first + lane();
    const uint4 bits = group < groups ? reinterpret_cast<const uint4*>(row.tables.edited)[group] : uint4{};
    const int count = __popc(bits.x) + __popc(bits.y) + __popc(bits.z) + __popc(bits.w);
    const int through = warp_inclusive_sum(count);
    const int start = __shfl_sync(kAllLanes, lane() == 31 ? atomicAdd(&scratch.num_listed, through) : 0, 31);
    if (group < groups) row.tables.first_edit[group] = start + through - count;
  }
  __syncthreads();
  return scratch.num_listed;
}

DEVICE_CALL void build_edits(const Launch& launch) {
  const int groups = Tables::num_chunks(launch.vocab_size) * kChunk / 128;
  u32* edited = row.tables.edited;
  for (int group = threadIdx.x; group < groups; group += kThreads) reinterpret_cast<uint4*>(edited)[group] = {};
  for (int i = threadIdx.x; i < kMaxSharedEdits / 4; i += kThreads) reinterpret_cast<uint4*>(scratch.tallies)[i] = {};
  if (threadIdx.x == 0) scratch.num_listed = 0;
  __syncthreads();
  for_each_reason([&](int id, u32) { atomicOr(edited + id / kStrip, 1u << id % kStrip); });
  __syncthreads();
  const int count = index_edits(groups);

  u32* tallies = scratch.tallies;
  if (count > launch.shared_edits) {
    if (threadIdx.x == 0) {
      if (!row.lease) take_lease(launch);
      row.edit_values = reinterpret_cast<float*>(row.lease + launch.tables_spill * Tables::bytes(launch.vocab_size));
    }
    __syncthreads();
    tallies = reinterpret_cast<u32*>(row.edit_values) + launch.max_edits;
    for (int index = threadIdx.x; index < count; index += kThreads) tallies[index] = 0;
    __syncthreads();
  }
  float* values = row.edit_values;  // each holds its token's id until the value is known
  for_each_reason([&](int id, u32 tally) {
    const int index = edit_index(id);
    const u32 before = tally == kCounted ? atomicAdd(tallies + index, tally) : atomicOr(tallies + index, tally);
    if (!before) values[index] = __int_as_float(id);
  });
  __syncthreads();

  for (int first = threadIdx.x; first < count; first += kBatch * kThreads) {
    u32 tally[kBatch];
    int id[kBatch];
    float value[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int index = first + i * kThreads;
      tally[i] = index < count ? tallies[index] : kBiased;
      if (!(tally[i] & kBiased)) id[i] = __float_as_int(values[index]), value[i] = dense_value(id[i]);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      if (!(tally[i] & kBiased)) values[first + i * kThreads] = edited_value(id[i], value[i], tally[i]);
  }
  for (int entry = threadIdx.x; entry < row.header.num_biases; entry += kThreads) {
    const int* pair = row.record + row.header.biases_at + 2 * entry;
    if (!row.span.holds(pair[0])) continue;
    const int index = edit_index(pair[0]);
    values[index] = edited_value(pair[0], dense_value(pair[0]) + __int_as_float(pair[1]), tallies[index]);
  }
  __syncthreads();
}

}  // namespace trt_sampler
