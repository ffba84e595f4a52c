// Opening a row: warp 0 finds its logits, reads its slot's header and has it planned, in three steps between which the
// block starts on other things.
#pragma once

#include "plan.cuh"

namespace trt_sampler {

// What every thread can know without the header, and so can start loading by.
struct Location {
  int place, entry, node, logits_row;  // the row is -1 if there is none
  const char* logits;
  Span span;

  static DEVICE Location of(const Launch& launch, u32 place) {
    const int entry = launch.nodes == 1 ? place : place / launch.nodes, node = place - entry * launch.nodes;
    return {int(place),
            entry,
            node,
            int(place),
            launch.logits + place * launch.logits_stride,
            {u32(launch.first_id), u32(launch.end_id)}};
  }

  // For a launch that says where each entry's rows are.
  DEVICE void look_up_logits(const Launch& launch) {
    const int first = __ldg(launch.logits_rows + entry);
    logits_row = first >= 0 && first < launch.num_rows - node ? first + node : -1;
    logits = launch.logits + logits_row * launch.logits_stride;
  }
};

// Reads the entry's drafts, by a warp. Node j follows draft j - 1.
DEVICE void read_drafts(const Launch& launch, int entry) {
#pragma unroll 1
  for (int node = 1 + lane(); node <= launch.num_drafts; node += 32) {
    const i64 index = static_cast<i64>(entry) * launch.num_drafts + node - 1;
    const int parent = launch.draft_parents ? launch.draft_parents[index] : node - 2;
    row.drafts[node] = launch.draft_ids[index];
    row.parents[node] = parent >= -1 && parent < node - 1 ? parent + 1 : -1;
  }
}

// The kernel before may yet write the slots, so one read while it runs is only a guess. But a right guess lets the
// header be fetched together with the true slot, and not after it.
struct Guess {
  int slot;
  int* record;  // null for what is no slot

  static DEVICE Guess of(const Launch& launch, int slot) {
    return {slot, is_slot(launch, slot) ? record_of(launch, slot) : nullptr};
  }
  DEVICE const u64* own_part() const { return reinterpret_cast<const u64*>(record) + lane(); }
  DEVICE u64 read() const { return record ? __ldcg(own_part()) : 0; }
};

// This can run while the kernel before still does.
DEVICE Guess prepare_row(const Launch& launch, const Location& at) {
  const int slot = launch.slots ? __ldcv(launch.slots + at.entry) : -1;
  constexpr int kCopied = offsetof(Row, logits), kCleared = offsetof(Row, drafts);
  static_assert(kCopied == 32 * sizeof(u64) && kCleared - kCopied <= 32 * sizeof(uint4));
  if (lane() < (kCleared - kCopied) / sizeof(uint4)) reinterpret_cast<uint4*>(&row.logits)[lane()] = {};
  __syncwarp();
  if (lane() == 0) {
    row.span = at.span, row.dtype = launch.dtype, row.num_chunks = Tables::chunks_of(launch.vocab_size);
    row.entry = at.entry, row.node = at.node, row.place = at.place;
  }
  const Guess guess = Guess::of(launch, slot);
  if (guess.record) prefetch(guess.own_part());
  return guess;
}

DEVICE void read_row(const Launch& launch, const Location& at, Guess guess) {
  u64 copy = guess.read();
  const int slot = launch.slots ? __ldcg(launch.slots + at.entry) : -1;
  if (lane() == 0) {  // while these are on their way
    row.logits = at.logits, row.logits_row = at.logits_row;
    if (launch.bitmask) row.bitmask = launch.bitmask + at.logits_row * launch.bitmask_stride;
    if (kTablesSpill) take_lease(launch);
  }
  if (UNLIKELY(launch.is_special)) read_drafts(launch, at.entry);
  if (UNLIKELY(slot != guess.slot)) guess = Guess::of(launch, slot), copy = guess.read();
  reinterpret_cast<u64*>(&row)[lane()] = copy;
  if (lane() == 0) row.slot = slot, row.record = guess.record;
  __syncwarp();
}

// A barrier must follow.
DEVICE void settle_row(const Launch& launch) {
  if (is_simple(launch)) {
    if (lane() == 0) plan_row<true>(launch);
    return;
  }
  __syncwarp();  // the header has been read, and may now be changed
  if (launch.num_drafts) trace_drafts(launch);
  if (lane() == 0 && (row.record || launch.mode == Mode::STATELESS)) plan_row<false>(launch);
}

}  // namespace trt_sampler
