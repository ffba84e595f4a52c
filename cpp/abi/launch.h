// What a kernel is told about one launch, by role. trt_sampler/step/ says what each tensor holds. A null pointer is a
// tensor that was not given.
#pragma once

#include "abi/fields.h"

namespace trt_sampler {

// By the time that a kernel sees it, `data` is where id 0 would be, and `stride` is in bytes.
struct Logits {
  TRT_SAMPLER_FIELDS((const char*, data) (i64, stride) (const int*, first_rows) (int, first_id) (int, end_id)
                     (int, dtype) (int, num_rows));
};

struct Batch {
  TRT_SAMPLER_FIELDS((const int*, slots) (int, size) (int, nodes) (int, mode));
};

// Which of the kernel's shortcuts the launch can take. host/launch.cu works it out.
struct Route {
  int is_plain;      // one row an entry, with no drafts, processed rows or given tokens, and tables in shared memory
  int starts_early;  // the kernel's own body can stream the logits: bf16, at full width, into shared memory
};

// How the stream shares the memory system. host/launch.cu works it out.
struct Pacing {
  TRT_SAMPLER_FIELDS((int, head_start_ns) (int, num_sms) (int, exceeds_l2));
};

struct Table {
  TRT_SAMPLER_FIELDS((int*, records) (i64, record_ints) (int, num_slots) (int, vocab_size) (int16_t*, beam_parents)
                     (int, beam_steps));
};

// What the caller has settled beforehand for some rows: a grammar's mask, a processor's result, or the token.
struct RowOverrides {
  TRT_SAMPLER_FIELDS((const u32*, bitmask) (i64, bitmask_stride) (const float*, processed)
                     (const int*, processed_rows) (int, num_processed) (const int*, tokens));
};

// Where numbers go by row and column. The strides count ints, and a wide number takes two.
struct alignas(16) Array {
  int* data;
  int row_stride;
  short column_stride, is_wide;
};

// Every mode's results. host/outputs.h says where they lie in a caller's tensors.
struct Outputs {
  // After each StatusRow come two more values of an entry, and then arrays that have a column for each depth, node or
  // BeamColumn.
  enum { kRejected = kStatusRows, kLastToken, kTokens, kNodes, kRowTokens, kBeams };
  enum { kId, kLogprob, kRank, kRawLogprob, kPickValues };
  Array by_entry[kBeams + 1];
  int num_depths;  // of kNodes
  // By node, which an engine numbers by its logits row for all but the kept set.
  int has_scores, num_top, num_named, num_kept;
  float least_logprob;
  Array of_pick[kPickValues], entropy, named_at, kept_count, kept_ids;
  struct Columns {
    Array ids, logprobs;
  } top, named;
};

// The drafter's distributions are in `rows`, or else `addresses` has the address and the count of each entry's.
// `kind` is the DraftKind that a launch which proposes is asked for.
struct Drafts {
  TRT_SAMPLER_FIELDS((const int*, ids) (const int*, parents) (int, count) (int, acceptance) (int, relaxed_top_n)
                     (float, relaxed_margin) (const char*, rows) (const i64*, addresses) (const int*, columns)
                     (i64, entry_stride) (i64, stride) (int, dtype) (int, width) (int, rows_are_logits) (int, kind)
                     (int, keeps_proposals));
};

struct Shards {
  TRT_SAMPLER_FIELDS((int*, candidates) (int, count) (int, num_candidates));
};

// A step of Mode::ENGINE. `drafts.ids` holds the input token of every row. It and `batch.slots` may be int64.
struct Engine {
  TRT_SAMPLER_FIELDS((int, slots_are_wide) (int, inputs_are_wide) (int, length_bias) (int, num_inputs)
                     (const i64*, input_indices) (const i64*, first_children) (const i64*, next_siblings)
                     (int*, failures) (u8*, kept_masks));
};

// Python gives the first four. configure() works out the rest: see row/workspace.cuh. A row's tables take their bytes
// in shared memory or else in its lease, and the other count is 0.
struct Workspace {
  TRT_SAMPLER_FIELDS((char*, memory) (int, max_nodes) (int, max_edits) (int, max_beam_candidates) (int, shared_edits)
                     (int, tables_in_shared) (int, tables_in_lease) (int, num_resident) (i64, lease_bytes)
                     (i64, arrivals_at) (i64, verdicts_at) (i64, ratios_at) (i64, proposals_at) (i64, lists_at)
                     (i64, fits_at) (i64, beam_candidates_at) (i64, leases_at));
};

// The map of a drafter's own vocabulary, in which the logits then are. `order` is null where it is the identity.
struct Narrow {
  TRT_SAMPLER_FIELDS((const int*, columns) (const int*, order) (const int*, starts) (int, width));
};

// Where Mode::FILTER and DraftKind::FILTERED write their rows, which are as wide as the logits and contiguous.
// The last three are for a draw by FlashInfer: see ForDraw in trt_sampler/backends/protocol.py.
struct Filtered {
  TRT_SAMPLER_FIELDS((char*, rows) (int, as_probs) (int, ties) (int*, is_bad) (u64*, first_numbers) (int, num_offsets));
};

// The slots' tables of counts. Python gives the first two, and configure() works out the rest: see row/counts.cuh.
struct Counts {
  TRT_SAMPLER_FIELDS((char*, memory) (int, max_history) (int, has_cells) (int, entries_at) (int, num_entries)
                     (i64, slot_bytes));
};

// What a block needs first comes first, so that it lies together in the constant cache.
struct Launch {
  TRT_SAMPLER_FIELDS((Logits, logits) (Batch, batch) (Route, route) (Pacing, pacing) (Table, table)
                     (RowOverrides, overrides) (Workspace, workspace) (Counts, counts) (Drafts, drafts)
                     (Shards, shards) (Engine, engine) (Narrow, narrow) (Filtered, filtered) (Outputs, out));
};

// Where a row without a record gets one field of its header or parameters from. It works out
// `source + stride * slot`, and takes what lies at that address, or the number itself: see ColumnKind.
struct FieldSource {
  TRT_SAMPLER_FIELDS((u64, source) (int, stride) (u16, to) /* bytes into the header */ (u16, kind));
};

struct FieldSources {
  i64 count;
  FieldSource list[kMaxColumns];
};

}  // namespace trt_sampler
