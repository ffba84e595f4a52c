// Planning a row: from the slot's header and the launch to what the block has to do.
#pragma once

#include "logits.cuh"
#include "record.cuh"

namespace trt_sampler {

constexpr int kAnyScore = Flag::LOGPROBS | Flag::RAW_LOGPROB | Flag::ENTROPY | Flag::KEPT_IDS;

DEVICE bool is_greedy(const Launch& launch, const Header& header) {
  return (header.top_k == 1) | !((header.temperature >= launch.greedy_below) & (header.top_p > 0) & (header.min_p < 1));
}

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
  header.seed = launch.seeds ? launch.seeds[own_seed ? entry : 0] : 0;
  header.sample = own_seed ? 0 : entry;
  header.length = offset, row.purpose = offset >> 32 << 8;
  header.min_length = INT_MIN;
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

// Finds the nodes that can be reached, and the path to this one, by a warp. A node is out of reach behind a draft that
// is no token, and where no token could follow it.
DEVICE void trace_drafts(const Launch& launch) {
  const int own_node = proposes(launch) ? launch.num_drafts : row.node;
  const int room = proposes(launch) ? kMaxNodes : row.header.max_length - row.header.length;
  int num_active = 0;
  bool is_chain = true;
#pragma unroll 1
  for (int node = lane(); node <= launch.num_drafts; node += 32) {
    int depth = 0, other = node;
#pragma unroll 1
    for (; other > 0 && static_cast<u32>(row.drafts[other]) < launch.vocab_size; other = row.parents[other]) ++depth;
    if (other || (node && depth >= room)) depth = -1;
    row.depths[node] = depth;
    num_active += depth >= 0, is_chain &= !node || row.parents[node] == node - 1;
    if (node != own_node) continue;
    row.depth = depth;
#pragma unroll 1
    for (other = node; depth > 0; other = row.parents[other]) row.path[--depth] = row.drafts[other];
  }
  num_active = Sum::in_warp(static_cast<u32>(num_active)), is_chain = __all_sync(kAllLanes, is_chain);
  if (lane() == 0 && !proposes(launch)) row.num_active = num_active, row.is_chain = is_chain;
  __syncwarp();
}

// Settles the entry's rule, and what this node verifies by it.
DEVICE void plan_verification(const Launch& launch) {
  if (!row.is_chain || row.num_active == 1 || (launch.mode != Mode::SAMPLE && launch.mode != Mode::WEIGH)) return;
  const bool by_probability = launch.acceptance == Acceptance::REJECTION || launch.acceptance == Acceptance::BLOCK;
  if (by_probability && (is_greedy(launch, row.header) || !find_draft_row(launch, row.entry, 0))) return;
  row.rule = launch.acceptance;
  if (row.node + 1 == row.num_active) return;
  const char* draft_row = by_probability ? find_draft_row(launch, row.entry, row.node) : nullptr;
  const int draft = row.drafts[row.node + 1];
  row.draft_row = draft_row, row.next_draft = draft,
  row.has_draft = draft_row || launch.acceptance == Acceptance::RELAXED;
  if (draft_row && !launch.draft_columns && draft < launch.draft_width)
    prefetch(draft_row + draft * bytes_of(launch.draft_dtype));
}

enum Need { kNothing, kEnding, kLogits };

// All that the common launch does without: the other modes, drafts, given tokens and processors' rows.
DEVICE Need plan_special(const Launch& launch) {
  Header& header = row.header;
  const bool is_bare = launch.mode == Mode::PROPOSE_TEMPERED || launch.mode == Mode::PROPOSE_PLAIN;
  if (launch.mode == Mode::STATELESS) read_stateless_settings(launch, row.entry);
  if (launch.processed_rows && row.logits_row >= 0) {
    const int index = launch.processed_rows[row.logits_row];
    if (index >= 0 && index < launch.num_processed)
      row.processed = launch.processed + static_cast<i64>(index) * launch.vocab_size;
  }
  if (header.flags & Flag::BEAM && launch.mode == Mode::SAMPLE) return row.node ? kNothing : kLogits;
  if (header.flags & Flag::BEAM && proposes(launch)) return kNothing;
  if (row.depth < 0) return kNothing;
  plan_verification(launch);
  if (is_bare) {
    header.flags = header.top_k = header.num_biases = header.ngram = header.allowed_at = header.min_length = 0;
    header.top_p = 1, header.min_p = header.top_p_decay = 0, header.embedding_bias = nullptr;
    if (launch.mode == Mode::PROPOSE_PLAIN) header.temperature = 1;
    row.purpose = row.at_depth(Purpose::DRAFT);
  }
  if (launch.mode == Mode::WEIGH) return row.rule != Acceptance::BLOCK ? kNothing : row.has_draft ? kLogits : kEnding;
  if (launch.mode == Mode::ELECT || header.flags & Flag::BEAM) return kEnding;
  if (launch.given_tokens && !row.has_draft) {
    row.token = launch.given_tokens[row.place];
    row.is_given = row.token >= 0 && row.token < launch.vocab_size;
  }
  return row.is_given && !(launch.scores && header.flags & kAnyScore) ? kEnding : kLogits;
}

// By one thread, with `row` cleared and the header in place. Plain `&` and `|` keep it free of branches.
// kSimple promises that is_simple() holds, which lets most of this fold away.
template <bool kSimple>
DEVICE void plan_row(const Launch& launch) {
  const bool is_special = !kSimple && launch.is_special;
  const Need need = kSimple                ? kLogits
                    : row.header.finish    ? kNothing
                    : UNLIKELY(is_special) ? plan_special(launch)
                                           : kLogits;
  if (need == kNothing) return;
  Header header = row.header;
  if (kSimple) {
    header.flags = header.num_biases = header.ngram = header.allowed_at = 0;
    header.embedding_bias = nullptr, header.top_p_decay = 0, header.min_length = INT_MIN;
  }
  const bool is_processed = !kSimple && row.processed, has_bitmask = !kSimple && launch.bitmask;
  const bool has_draft = !kSimple && row.has_draft, is_given = !kSimple && row.is_given;
  const bool is_alone = kSimple || row.num_active <= 1;
  const int position = header.length + (kSimple ? 0 : row.depth);
  const int flags = (launch.scores != nullptr) & ((header.flags & kAnyScore) != 0) ? header.flags : 0;
  const bool is_beam = (header.flags & Flag::BEAM) != 0 & (!is_special || launch.mode == Mode::SAMPLE);
  const bool wanted = (need == kLogits) & (header.cumulative > -INFINITY), streams = wanted & (row.logits_row >= 0);
  const bool greedy = is_greedy(launch, header), is_wide = !greedy & !header.top_k;
  const bool has_embedding_bias = header.embedding_bias;
  const bool changes_values = (header.flags & Flag::PENALTIES) | header.num_biases;
  const bool has_edits =
      changes_values | (header.flags & Flag::BAD_WORDS) | header.ngram | (position < header.min_length);
  const bool shifted = is_beam & !is_processed & (changes_values | has_embedding_bias);
  const bool needs_kept = (flags & (Flag::PROCESSED | Flag::KEPT_IDS)) | has_draft;
  const bool scores_raw = (flags & (Flag::LOGPROBS | Flag::ENTROPY)) != 0 & !(flags & Flag::PROCESSED);
  const bool draws = streams & !is_beam & !is_given & (!is_special || launch.mode != Mode::NOMINATE);

  Plan plan{};
  plan.active = true, plan.streams = streams, plan.is_beam = is_beam, plan.greedy = greedy;
  plan.has_edits = has_edits, plan.shifted = shifted, plan.is_dense = is_processed | shifted | has_embedding_bias;
  plan.adjusted = !shifted & (has_edits | is_processed | has_embedding_bias | has_bitmask | (header.allowed_at != 0));
  plan.sums_raw = is_beam | scores_raw | ((flags & Flag::RAW_LOGPROB) != 0);
  plan.sums_moment = scores_raw & ((flags & Flag::ENTROPY) != 0);
  plan.sums_kept = is_wide & !(header.min_p > 0) & (needs_kept | (header.top_p < 1) | (header.top_p_decay != 0));
  plan.bounds = draws & is_wide & !needs_kept;
  plan.needs_kept = needs_kept, plan.draws = draws, plan.decays = header.top_p_decay != 0;
  plan.is_plain = draws & !flags & is_alone & (!is_special || launch.mode == Mode::SAMPLE);
  const float inverse_temperature = greedy ? 1 : __fdividef(1, header.temperature);
  row.plan = plan, row.position = position, row.score_flags = flags;
  row.inverse_temperature = inverse_temperature;
  row.raw_inverse_temperature = flags & Flag::TEMPERED ? inverse_temperature : 1;
  if (wanted & !streams) row.error = RowError::MISPLACED;
  if (header.allowed_at) row.allowed = reinterpret_cast<const u32*>(row.record + header.allowed_at);
}

// Whether a running request has no settings but its filters, in a launch that adds nothing to them.
DEVICE bool is_simple(const Launch& launch) {
  const Header& header = row.header;
  return !(launch.is_special | header.finish | header.flags & ~Flag::PLAIN | header.num_biases | header.ngram |
           header.allowed_at) &
         (row.record != nullptr) & !launch.bitmask & !header.embedding_bias & (header.top_p_decay == 0) &
         (header.length >= header.min_length);
}

}  // namespace trt_sampler
