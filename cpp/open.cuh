// Opening a row: warp 0 reads the slot's header and works out what the block has to do.
#pragma once

#include "logits.cuh"
#include "record.cuh"

namespace trt_sampler {

constexpr float kHottest = 1e30f;  // its reciprocal is still a normal number

__host__ __device__ inline bool proposes(const Launch& launch) {
  return launch.mode >= Mode::PROPOSE_SHARED && launch.mode <= Mode::PROPOSE_PLAIN;
}

// A proposal takes the drafts as its path, and so has one node.
__host__ __device__ inline int nodes_per_entry(const Launch& launch) {
  return proposes(launch) ? 1 : 1 + launch.num_drafts;
}

// What every thread can know without the header, and so can start loading by.
struct Location {
  int place, entry, node, logits_row;  // the row is -1 if there is none
  const char* logits;
  Span span;

  static DEVICE Location of(const Launch& launch, int place) {
    const int nodes = nodes_per_entry(launch), entry = nodes == 1 ? place : place / nodes, node = place - entry * nodes;
    int index = place;
    if (launch.logits_rows) {
      const int first = __ldg(launch.logits_rows + entry);
      index = first >= 0 && first < launch.num_rows - node ? first + node : -1;
    }
    const int begin = min(launch.vocab_offset, launch.vocab_size);
    const char* logits = launch.logits + (index * launch.logits_stride - begin) * bytes_of(launch.dtype);
    return {place, entry, node, index, logits, {begin, begin + min(launch.num_columns, launch.vocab_size - begin)}};
  }
};

DEVICE void read_stateless_settings(const Launch& launch, int entry) {
  Header& header = row.header;
  header.temperature = launch.temperature_rows ? launch.temperature_rows[entry] : launch.temperature;
  if (header.temperature > kHottest) header.temperature = kHottest;
  header.top_k = launch.top_k_rows ? launch.top_k_rows[entry] : launch.top_k;
  if (header.top_k != 1 && (header.top_k < 0 || header.top_k >= launch.vocab_size)) header.top_k = 0;
  header.top_p = launch.top_p_rows ? launch.top_p_rows[entry] : launch.top_p;
  header.min_p = launch.min_p_rows ? launch.min_p_rows[entry] : launch.min_p;
  header.flags = launch.flags, header.num_top = launch.num_top;
  const bool own_seed = launch.num_seeds > 1;
  const u64 offset = launch.seeds ? launch.offsets[own_seed ? entry : 0] : 0;
  row.noise = {launch.seeds ? launch.seeds[own_seed ? entry : 0] : launch.host_seed, static_cast<u32>(offset),
               own_seed ? 0u : entry, static_cast<u32>(offset >> 32 << 8)};
}

// The distribution of the draft after `node`, or null.
DEVICE const char* find_draft_row(const Launch& launch, int entry, int node) {
  const char* rows = launch.draft_rows;
  if (launch.draft_addresses) {
    rows = reinterpret_cast<const char*>(launch.draft_addresses[2 * entry]);
    if (node >= launch.draft_addresses[2 * entry + 1]) return nullptr;
  }
  return rows ? rows + (entry * launch.draft_entry_stride + node * launch.draft_stride) * bytes_of(launch.draft_dtype)
              : nullptr;
}

// Finds the nodes that can be reached, the path to this one, and the entry's rule. `row.drafts` has been read.
DEVICE void trace_drafts(const Launch& launch, bool greedy) {
  const int nodes = 1 + launch.num_drafts;
  const int room = proposes(launch) ? kMaxNodes + 1 : row.header.max_length - row.header.length;
  bool is_chain = true;
  int num_active = 1;
  row.depths[0] = 0;
  for (int node = 1; node < nodes; ++node) {
    const int parent = row.parents[node], draft = row.drafts[node];
    const int depth = parent >= 0 && row.depths[parent] >= 0 ? row.depths[parent] + 1 : room;
    const bool active = draft >= 0 && draft < launch.vocab_size && depth < room;
    row.depths[node] = active ? depth : -1;
    num_active += active, is_chain &= parent == node - 1;
  }
  int node = proposes(launch) ? nodes - 1 : row.node;
  row.active = row.depths[node] >= 0;
  if (!row.active) return;
  row.depth = row.depths[node];
  for (; node > 0; node = row.parents[node]) row.path[row.depths[node] - 1] = row.drafts[node];
  if (proposes(launch)) return;

  row.num_active = num_active;
  if (!is_chain || num_active == 1 || (launch.mode != Mode::SAMPLE && launch.mode != Mode::WEIGH)) return;
  const bool by_probability = launch.acceptance == Acceptance::REJECTION || launch.acceptance == Acceptance::BLOCK;
  if (by_probability && (greedy || !find_draft_row(launch, row.entry, 0))) return;
  row.rule = launch.acceptance;
  if (by_probability && row.node + 1 < num_active) row.draft_row = find_draft_row(launch, row.entry, row.node);
  if (row.node + 1 < num_active && (row.draft_row || row.rule == Acceptance::RELAXED))
    row.next_draft = row.drafts[row.node + 1];
}

DEVICE void plan_adjustments(const Launch& launch, int logits_row, bool is_beam) {
  const Header& header = row.header;
  const float* processed = nullptr;
  if (launch.processed_rows) {
    const int index = launch.processed_rows[logits_row];
    if (index >= 0 && index < launch.num_processed)
      processed = launch.processed + static_cast<i64>(index) * launch.vocab_size;
  }
  const bool changes_values = header.flags & Flag::PENALTIES || header.num_biases;
  const bool has_edits = changes_values || header.flags & Flag::BAD_WORDS || header.ngram ||
                         (header.length + row.depth < header.min_length && header.num_endings);
  const bool shifted = is_beam && !processed && (changes_values || header.embedding_bias);
  row.processed = processed, row.embedding_bias = header.embedding_bias;
  if (launch.bitmask) row.bitmask = launch.bitmask + logits_row * launch.bitmask_stride;
  if (header.allowed_at) row.allowed = reinterpret_cast<const u32*>(row.record + header.allowed_at);
  row.has_edits = has_edits, row.shifted = shifted;
  row.adjusted = !shifted && (has_edits || processed || header.embedding_bias || launch.bitmask || header.allowed_at);
}

// What the stream must work out on the way.
DEVICE void plan_stream(const Launch& launch, bool greedy, bool is_beam) {
  const Header& header = row.header;
  constexpr int kAnyScore = Flag::LOGPROBS | Flag::RAW_LOGPROB | Flag::ENTROPY | Flag::KEPT_IDS;
  const bool reports = launch.scores && (launch.mode == Mode::SAMPLE || launch.mode == Mode::STATELESS);
  const int flags = reports && header.flags & kAnyScore ? header.flags : 0;
  const float inverse_temperature = greedy ? 1 : __frcp_rn(header.temperature);
  const bool needs_kept = flags & (Flag::PROCESSED | Flag::KEPT_IDS) || row.next_draft >= 0;
  const bool is_wide = !greedy && !header.top_k;
  row.greedy = greedy, row.score_flags = flags, row.needs_kept = needs_kept;
  row.inverse_temperature = inverse_temperature;
  row.raw_inverse_temperature = flags & Flag::TEMPERED ? inverse_temperature : 1;
  row.sums_raw =
      is_beam || flags & Flag::RAW_LOGPROB || (flags & (Flag::LOGPROBS | Flag::ENTROPY) && !(flags & Flag::PROCESSED));
  row.sums_kept = is_wide && !(header.min_p > 0) && (needs_kept || header.top_p < 1 || header.top_p_decay);
  row.lifts_purpose = is_wide && !row.draft_row && row.given_token < 0 ? row.noise.kind() : -1;
}

// By one thread, with all of `row` cleared and the header in place.
DEVICE void plan_row(const Launch& launch, const Location& at) {
  Header& header = row.header;
  const bool is_bare = launch.mode == Mode::PROPOSE_TEMPERED || launch.mode == Mode::PROPOSE_PLAIN;
  if (launch.mode == Mode::STATELESS) read_stateless_settings(launch, at.entry);
  if (is_bare) header.top_k = 0, header.top_p = 1, header.min_p = header.top_p_decay = 0;
  if (launch.mode == Mode::PROPOSE_PLAIN) header.temperature = 1;
  const bool greedy =
      header.top_k == 1 || !(header.temperature >= launch.greedy_below && header.top_p > 0 && header.min_p < 1);
  const bool is_beam = header.flags & Flag::BEAM && launch.mode == Mode::SAMPLE;
  if (header.finish || (is_beam && at.node) || (header.flags & Flag::BEAM && proposes(launch))) return;

  row.active = true, row.num_active = 1, row.next_draft = row.given_token = -1;
  if (launch.num_drafts && !is_beam) trace_drafts(launch, greedy);
  if (launch.mode == Mode::WEIGH && row.rule != Acceptance::BLOCK) row.active = false;
  if (!row.active) return;
  row.position = header.length + row.depth;
  if (launch.mode != Mode::STATELESS)
    row.noise = {header.seed, static_cast<u32>(row.position), static_cast<u32>(header.sample),
                 is_bare ? Purpose::DRAFT | row.depth << 8 : 0u};
  if (launch.given_tokens && !is_beam && row.next_draft < 0) {
    const int token = launch.given_tokens[at.place];
    if (token >= 0 && token < launch.vocab_size) row.given_token = token;
  }
  plan_stream(launch, greedy, is_beam);

  const bool needs_logits = launch.mode == Mode::WEIGH ? row.next_draft >= 0
                            : is_beam ? header.cumulative > -INFINITY
                                      : launch.mode != Mode::ELECT && (row.given_token < 0 || row.score_flags);
  if (!needs_logits) return;
  if (at.logits_row < 0) {
    row.error = RowError::MISPLACED;
    return;
  }
  row.streams = true;
  if (!is_bare) plan_adjustments(launch, at.logits_row, is_beam);
}

// A barrier must follow.
DEVICE void open_row(const Launch& launch, const Location& at) {
  if (warp()) return;
  const bool is_stateless = launch.mode == Mode::STATELESS;
  const int slot = is_stateless ? -1 : __ldg(launch.slots + at.entry);
  constexpr int kHeaderPairs = sizeof(Header) / 8, kClearedPairs = offsetof(Row, drafts) / 8;
  static_assert(kHeaderPairs <= 32 && offsetof(Row, header) == 0 && offsetof(Row, drafts) % 8 == 0);
  u64* pairs = reinterpret_cast<u64*>(&row);
  int* record = is_slot(launch, slot) ? record_of(launch, slot) : nullptr;
  const u64 header_pair = record && lane() < kHeaderPairs ? __ldcg(reinterpret_cast<const u64*>(record) + lane()) : 0;
  for (int node = 1 + lane(); node <= launch.num_drafts; node += 32) {
    const i64 index = static_cast<i64>(at.entry) * launch.num_drafts + node - 1;
    const int parent = launch.draft_parents ? launch.draft_parents[index] : node - 2;
    row.drafts[node] = launch.draft_ids[index];
    row.parents[node] = parent >= -1 && parent < node - 1 ? parent + 1 : -1;
  }
  for (int index = kHeaderPairs + lane(); index < kClearedPairs; index += 32) pairs[index] = 0;
  __syncwarp();
  if (lane() == 0) {  // while the header is on its way
    row.record = record, row.slot = slot, row.entry = at.entry, row.node = at.node, row.place = at.place;
    row.logits = at.logits, row.dtype = launch.dtype, row.span = at.span;
    char* memory = reinterpret_cast<char*>(dynamic_memory);
    if (launch.tables_spill) take_lease(launch);
    row.tables = Tables::at(launch.tables_spill ? row.lease : memory, launch.vocab_size);
    row.edit_values = reinterpret_cast<float*>(memory + (launch.tables_spill ? 0 : Tables::bytes(launch.vocab_size)));
  }
  if (lane() < kHeaderPairs) pairs[lane()] = header_pair;
  __syncwarp();
  if (lane() == 0 && (record || is_stateless)) plan_row(launch, at);
}

}  // namespace trt_sampler
