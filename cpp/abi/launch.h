// What a kernel is told about one launch, by role. trt_sampler/step/ says what each tensor holds. A null pointer is a
// tensor that was not given.
#pragma once

#include "abi/fields.h"

namespace trt_sampler {

#define TRT_SAMPLER_STRUCT(Name, FIELDS) \
  struct Name {                          \
    TRT_SAMPLER_FIELDS(FIELDS)           \
  };

// clang-format off
// By the time that a kernel sees it, `data` is where id 0 would be, and `stride` is in bytes.
#define TRT_SAMPLER_LOGITS(X)                                                                                          \
  X(const char*, data) X(i64, stride) X(const int*, first_rows) X(int, first_id) X(int, end_id) X(int, dtype)          \
  X(int, num_rows)
TRT_SAMPLER_STRUCT(Logits, TRT_SAMPLER_LOGITS)

// `weighs` marks the first of block verification's two launches, which only finds p / q of each draft.
#define TRT_SAMPLER_BATCH(X) X(const int*, slots) X(int, size) X(int, nodes) X(int, mode) X(int, weighs)
TRT_SAMPLER_STRUCT(Batch, TRT_SAMPLER_BATCH)

// How the stream shares the memory system. host/launch.cu works it out.
#define TRT_SAMPLER_PACING(X) X(int, head_start_ns) X(int, num_sms) X(int, exceeds_l2)
TRT_SAMPLER_STRUCT(Pacing, TRT_SAMPLER_PACING)

#define TRT_SAMPLER_TABLE(X)                                                                                           \
  X(int*, records) X(i64, record_ints) X(int, num_slots) X(int, vocab_size) X(int16_t*, beam_parents) X(int, beam_steps)
TRT_SAMPLER_STRUCT(Table, TRT_SAMPLER_TABLE)

// What the caller has settled beforehand for some rows: a grammar's mask, a processor's result, or the token.
#define TRT_SAMPLER_GIVEN(X)                                                                                           \
  X(const u32*, bitmask) X(i64, bitmask_stride) X(const float*, processed) X(const int*, processed_rows)               \
  X(int, num_processed) X(const int*, tokens)
TRT_SAMPLER_STRUCT(Given, TRT_SAMPLER_GIVEN)

#define TRT_SAMPLER_OUTPUTS(X)                                                                                         \
  X(int*, scores) X(int*, new_tokens) X(int*, status) X(int*, beams) X(int*, accepted_tokens) X(int*, accepted_nodes)  \
  X(int, num_top) X(int, scores_width) X(int*, kept_ids) X(int, kept_width) X(int, status_stride)
TRT_SAMPLER_STRUCT(Outputs, TRT_SAMPLER_OUTPUTS)

// The drafter's distributions are in `rows`, or else `addresses` has the address and the count of each entry's.
#define TRT_SAMPLER_DRAFTS(X)                                                                                          \
  X(const int*, ids) X(const int*, parents) X(int, count) X(int, acceptance) X(int, relaxed_top_n)                     \
  X(float, relaxed_margin) X(const char*, rows) X(const i64*, addresses) X(const int*, columns) X(i64, entry_stride)   \
  X(i64, stride) X(int, dtype) X(int, width) X(int, rows_are_logits)
TRT_SAMPLER_STRUCT(Drafts, TRT_SAMPLER_DRAFTS)

#define TRT_SAMPLER_SHARDS(X) X(int*, candidates) X(int, count) X(int, num_candidates)
TRT_SAMPLER_STRUCT(Shards, TRT_SAMPLER_SHARDS)

// A step of Mode::ENGINE. `batch.slots` may be int64, and `drafts.ids` holds the input token of every row.
#define TRT_SAMPLER_ENGINE(X)                                                                                          \
  X(int, slots_are_wide) X(int, length_bias) X(int, num_inputs) X(const i64*, input_indices) \
  X(i64*, tokens) X(int*, counts) X(int*, rejected) X(int*, failures)                                                  \
  X(i64*, logprob_ids) X(float*, logprobs) X(i64*, ranks) X(int, logprobs_width)                                       \
  X(int, kept_width) X(int*, kept_ids) X(int*, kept_counts) X(u8*, kept_masks)
TRT_SAMPLER_STRUCT(Engine, TRT_SAMPLER_ENGINE)

// Python gives the first four. configure() works out the rest: see row/workspace.cuh.
#define TRT_SAMPLER_WORKSPACE(X)                                                                                       \
  X(char*, memory) X(int, max_nodes) X(int, max_edits) X(int, max_beam_candidates) X(int, shared_edits)                \
  X(int, num_resident) X(i64, lease_bytes) X(i64, arrivals_at) X(i64, verdicts_at) X(i64, ratios_at)                   \
  X(i64, beam_candidates_at) X(i64, leases_at)
TRT_SAMPLER_STRUCT(Workspace, TRT_SAMPLER_WORKSPACE)

// The map of a drafter's own vocabulary, in which the logits then are. `order` is null where it is the identity.
#define TRT_SAMPLER_NARROW(X) X(const int*, columns) X(const int*, order) X(const int*, starts) X(int, width)
TRT_SAMPLER_STRUCT(Narrow, TRT_SAMPLER_NARROW)

// Where Mode::FILTER and Mode::PROPOSE_FILTERED write their rows, which are as wide as the logits and contiguous.
#define TRT_SAMPLER_FILTERED(X) X(char*, rows) X(int, as_probs) X(int, ties)
TRT_SAMPLER_STRUCT(Filtered, TRT_SAMPLER_FILTERED)

// The slots' tables of counts. Python gives the first two, and configure() works out the rest: see row/counts.cuh.
#define TRT_SAMPLER_COUNTS(X)                                                                                          \
  X(char*, memory) X(int, max_history) X(int, has_cells) X(int, entries_at) X(int, num_entries) X(i64, slot_bytes)
TRT_SAMPLER_STRUCT(Counts, TRT_SAMPLER_COUNTS)

// What a block needs first comes first, so that it lies together in the constant cache.
#define TRT_SAMPLER_LAUNCH(X)                                                                                          \
  X(Logits, logits) X(Batch, batch) X(Pacing, pacing) X(Table, table) X(Given, given) X(Outputs, out)                  \
  X(Workspace, workspace) X(Counts, counts) X(Drafts, drafts) X(Shards, shards) X(Engine, engine)                   \
  X(Narrow, narrow) X(Filtered, filtered)
TRT_SAMPLER_STRUCT(Launch, TRT_SAMPLER_LAUNCH)
// clang-format on

// Where a row without a record gets one field of its header or parameters from. It works out
// `source + stride * slot`, and takes what lies at that address, or the number itself: see ColumnKind.
#define TRT_SAMPLER_COLUMN(X) X(u64, source) X(int, stride) X(u16, to) /* bytes into the header */ X(u16, kind)
TRT_SAMPLER_STRUCT(Column, TRT_SAMPLER_COLUMN)

struct Columns {
  i64 count;
  Column list[kMaxColumns];
};

// The builds of the kernel, among which the host chooses. Each leaves out the code that its launches cannot reach.
enum class Variant {
  kStep,       // Mode::SAMPLE with no drafts, processed rows or given tokens
  kGeneral,    // every other launch that streams logits for slots with records
  kStateless,  // rows that take their settings from columns
  kSpilled,    // all of those, for a vocabulary whose tables do not fit shared memory
  kElect,      // Mode::ELECT, which reads no logits
};

template <Variant>
const void* kernel_of();

}  // namespace trt_sampler
