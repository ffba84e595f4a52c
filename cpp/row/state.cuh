// What a block knows about its row: the header, the plan, and what each stage has found.

constexpr int kStripsPerChunk = kChunk / kStrip;
constexpr int kMaxParameterBytes = 1024;  // with the header

// A token, with what commit needs to know about it.
struct Pick {
  int token, finish;
  float logprob, raw_logprob;
  int rank;
};

// What one node decided. Under block verification a node learns only later whether its draft went on.
struct alignas(16) Verdict {
  Pick own, draft;
  int error;
  union {
    int can_stop;
    int num_candidates;  // of a beam
  };

  DEVICE Pick& pick(bool is_draft) { return is_draft ? draft : own; }
};

// A draft, and how it was drawn. A `kind` of 0 is no proposal.
struct alignas(16) Proposal {
  u32 tag;
  int token;
  float scale;  // what the logits were multiplied by: the fitted scale, or for DraftKind::TEMPERED 1 / temperature
  u8 kind;
  u8 listed, kept;  // how many tokens its list has, if it was drawn with the fitted scale, and the filters kept
};

// Which logits a table or a walk is about. kPlain is kRaw with less code, for a row of which is_plain() holds.
enum View : int { kAdjusted, kRaw, kPlain = 2 | kRaw };

// The ids that a row holds: all of the vocabulary, or a shard. Tables cover its chunks in full.
struct Span {
  u32 begin, end;
  DEVICE bool holds(u32 id) const { return id >= begin && id < end; }
  DEVICE bool surrounds(u32 first, u32 count) const { return first > begin && first + count + 1 < end; }
  DEVICE u32 first_chunk() const { return begin / kChunk; }
  DEVICE u32 end_chunk() const { return (end + kChunk - 1) / kChunk; }
  DEVICE u32 first_strip() const { return first_chunk() * kStripsPerChunk; }
  DEVICE u32 end_strip() const { return end_chunk() * kStripsPerChunk; }
};

// What a block has to do with its row.
struct Plan {
  u32 active : 1;     // not padding, a finished sequence, or a node behind a draft that is no token
  u32 streams : 1;    // the logits are needed
  u32 adjusted : 1;   // the stream adjusts them, and so keeps a second table for the raw ones
  u32 has_edits : 1;  // see prepare/edits.cuh
  u32 is_dense : 1;   // an adjustment touches every token
  u32 shifted : 1;    // a beam's logits turn into logprobs first
  u32 sums_raw : 1, sums_moment : 1, sums_kept : 1;  // what the stream adds up on the way
  u32 has_noise_bounds : 1;                          // and whether it bounds each strip's scores for the race
  u32 greedy : 1;
  u32 needs_kept : 1;       // the kept set's floor and mass, which a draw alone can often do without
  u32 draws : 1;            // the row's finish starts with a draw
  u32 is_alone : 1;         // which no draft and no other node has a say in
  u32 commits_at_once : 1;  // and there is nothing more to do than to commit that token
  u32 is_beam : 1;
  u32 has_preliminaries : 1;  // see finish/finish.cuh
  u32 streams_alone : 1;      // the first block makes a second pass, without the rest of its cluster
  u32 prepares : 1;           // some feature has to see to the row before the stream
  u32 refines : 1;            // see select/refine.cuh
  u32 sums_kept_moment : 1;
  u32 has_table : 1;        // the slot's table of counts is up to date, and the commit has to keep it so
  u32 looks_up_counts : 1;  // the penalties come from a table of counts
  u32 lazy_penalties : 1;   // and the stream leaves them out: see features/penalties.cuh
  u32 walks_counts : 1;     // they come from tokens that no table has, which makes edits
  u32 has_ceiling : 1;
  u32 tables_in_lease : 1;

  DEVICE bool streams_counts() const { return looks_up_counts & !lazy_penalties; }
};

// The kept set: the tokens with a key of `floor` or more.
struct Kept {
  Key floor;
  Mass mass;
  int count;   // 0 if the set is not in the list
  int sorted;  // how many of the row's best tokens the list holds

  DEVICE bool holds(Key key) const { return key >= floor; }
};

// What a filtered row keeps: the logits of `least` or more, and the column `only` unless that is -1.
struct alignas(16) Cut {
  float least, top, scale;  // the scale turns weights into probabilities
  int only;
};

// How logits turn into weights (the best token's is 1) and logprobs.
struct Softmax {
  float top, inverse_temperature, log_sum;

  DEVICE float scaled(float value) const { return __fmul_rn(value - top, inverse_temperature); }
  DEVICE float bits(float value) const { return (value - top) * (inverse_temperature * kLog2e); }
  DEVICE float weight(float value) const { return fast_exp2(bits(value)); }
  DEVICE Mass mass(float value) const { return to_mass(weight(value)); }
  DEVICE float logprob(float value) const { return scaled(value) - log_sum; }
};

// One thread writes a field, and a barrier comes before any other reads it.
// Keeping this out of registers is what lets the rare paths be calls that spill nothing.
struct alignas(16) Row {
  // A copy of the start of the record.
  Header header;
  char parameters[kMaxParameterBytes - sizeof(Header)];

  alignas(16) const char* logits;  // where id 0 would be
  Span span;
  char* tables;  // see row/tables.cuh
  int num_chunks, dtype;
  int* record;  // null for padding, and for a row that has columns
  int* origin;  // where the parameters were copied from: the record, an engine's record of extra settings, or null
  int slot, entry, node, place, logits_row;
  char* lease;
  int lease_index, error;

  // Adjustments.
  const float* processed;
  const u32 *bitmask, *allowed;
  float* edit_values;  // null where every edit is a ban
  u32* tallies;
  Flags extra_flags;           // those that came from an engine's record of extra settings
  float shift_top, shift_log;  // what turns a beam's logits into logprobs
  int num_edits, num_repeats;

  // The draw.
  alignas(16) u32 tops[2];  // by View, ordered
  Plan plan;
  int position;  // of its token
  u32 counter;   // what its noise takes for that
  float filter_temperature, inverse_temperature, raw_inverse_temperature;
  int score_flags, purpose;
  Mass top_p_total;  // what top-p takes a share of, where that is not the mass of the tokens that it chooses among
  bool is_given;
  bool is_cold;  // greedy by its temperature, and not by a filter
  int token;
  Kept kept;
  Key ceiling;  // unless it is 0, the tokens ahead of it count as banned
  int forced;
  Cut cut;

  // Drafts.
  int depth;  // how many lead to this node, or -1
  int rule, num_active;
  int num_rows;  // of an engine's entry
  bool is_chain;
  bool has_draft;         // whether a rule other than the strict one verifies `next_draft`
  bool has_distribution;  // and goes by the list of `proposal`, or by `draft_row`
  int next_draft;
  int num_proposed;  // how many of the chain's first nodes are verified by their proposals
  const char* draft_row;
  Proposal proposal;  // the one that is being drawn, or that follows this node

  // From here on nothing is cleared.
  alignas(16) int drafts[kMaxNodes];             // by node: the token that leads to it
  int path[kMaxNodes];                           // the drafts that lead here
  int8_t parents[kMaxNodes], depths[kMaxNodes];  // by node; the depth is -1 where it is not active

  // What the finish has found.
  alignas(16) int proposed_ids[kProposalSize];
  float proposed_probs[kProposalSize];
  Mass whole_mass, whole_moment;  // the second sums each weight times minus its log2
  Softmax raw;
  float raw_entropy;
  Verdict verdict;

  DEVICE u32 at_depth(int kind) const { return kind | depth << 8; }  // a Purpose, as this node's noise takes it
  DEVICE Noise noise(u32 purpose) const { return {header.seed, counter, u32(header.sample), purpose}; }
  DEVICE Softmax softmax() const { return {unordered(tops[kAdjusted]), inverse_temperature}; }
};
