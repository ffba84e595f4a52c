// An entry's drafts: reading them, finding the nodes that they reach, and choosing the rule that verifies them.
#pragma once

#include "features/all.cuh"

namespace trt_sampler {

// By a warp. Node j follows draft j - 1.
DEVICE void read_drafts(const Launch& launch, int entry) {
  const Drafts& drafts = launch.drafts;
#pragma unroll 1
  for (int node = 1 + lane(); node <= drafts.count; node += 32) {
    const i64 index = static_cast<i64>(entry) * drafts.count + node - 1;
    const int parent = drafts.parents ? drafts.parents[index] : node - 2;
    row().drafts[node] = drafts.ids[index];
    row().parents[node] = parent >= -1 && parent < node - 1 ? parent + 1 : -1;
  }
}

// The same for an engine's chain, whose drafts are the input tokens of its rows after the first.
DEVICE void read_engine_drafts(const Launch& launch, int first_row, int num_rows) {
#pragma unroll 1
  for (int node = 1 + lane(); node <= launch.drafts.count; node += 32) {
    const i64* indices = launch.engine.input_indices;
    const u64 index = node >= num_rows ? ~0ull : indices ? indices[first_row + node] : first_row + node;
    row().drafts[node] = index < launch.engine.num_inputs ? launch.drafts.ids[index] : -1;
    row().parents[node] = node - 1;
  }
}

// How many tokens the entry may emit. Drafts that an engine sends before the end of a prefill are placeholders.
DEVICE int room_for_tokens(const Launch& launch) {
  const Header& header = row().header;
  if (is_mode<Mode::ENGINE>(launch)) return header.length > header.prefill_length ? kMaxNodes : 1;
  return proposes(launch) ? kMaxNodes : header.max_length - header.length;
}

// The distribution of the draft after `node`, or null.
DEVICE const char* find_draft_row(const Launch& launch, int node) {
  const int entry = is_mode<Mode::ENGINE>(launch) ? row().slot : row().entry;  // an engine keeps them by slot
  const char* rows = launch.drafts.rows;
  if (launch.drafts.addresses) {
    rows = reinterpret_cast<const char*>(launch.drafts.addresses[2 * entry]);
    if (node >= launch.drafts.addresses[2 * entry + 1]) return nullptr;
  }
  return rows
             ? rows + (entry * launch.drafts.entry_stride + node * launch.drafts.stride) * bytes_of(launch.drafts.dtype)
             : nullptr;
}

// Finds the nodes that can be reached, and the path to this one, by a warp. A node is out of reach behind a draft that
// is no token, and where no token could follow it.
DEVICE void trace_drafts(const Launch& launch) {
  const int own_node = proposes(launch) ? launch.drafts.count : row().node;
  const int room = room_for_tokens(launch);
  int num_active = 0;
  bool is_chain = true;
#pragma unroll 1
  for (int node = lane(); node <= launch.drafts.count; node += 32) {
    int depth = 0, other = node;
#pragma unroll 1
    for (; other > 0 && static_cast<u32>(row().drafts[other]) < launch.table.vocab_size; other = row().parents[other])
      ++depth;
    if (other || (node && depth >= room)) depth = -1;
    row().depths[node] = depth;
    num_active += depth >= 0, is_chain &= !node || row().parents[node] == node - 1;
    if (node != own_node) continue;
    row().depth = depth;
#pragma unroll 1
    for (other = node; depth > 0; other = row().parents[other]) row().path[--depth] = row().drafts[other];
  }
  num_active = Sum::in_warp(static_cast<u32>(num_active)), is_chain = __all_sync(kAllLanes, is_chain);
  if (lane() == 0 && !proposes(launch)) row().num_active = num_active, row().is_chain = is_chain;
  __syncwarp();
}

// Settles the entry's rule, and what this node verifies by it.
DEVICE void plan_verification(const Launch& launch) {
  if (!row().is_chain || row().num_active == 1 || !(is_mode<Mode::SAMPLE>(launch) || is_mode<Mode::ENGINE>(launch)))
    return;
  const bool by_probability =
      launch.drafts.acceptance == Acceptance::REJECTION || launch.drafts.acceptance == Acceptance::BLOCK;
  if (by_probability && (!has<Temperature>() || has<Watermark>() || !find_draft_row(launch, 0))) return;
  row().rule = launch.drafts.acceptance;
  if (row().node + 1 == row().num_active) return;
  const char* draft_row = by_probability ? find_draft_row(launch, row().node) : nullptr;
  const int draft = row().drafts[row().node + 1];
  row().draft_row = draft_row, row().next_draft = draft,
  row().has_draft = draft_row || launch.drafts.acceptance == Acceptance::RELAXED;
  if (draft_row && !launch.drafts.columns && draft < launch.drafts.width)
    prefetch(draft_row + draft * bytes_of(launch.drafts.dtype));
}

}  // namespace trt_sampler
