// What a block keeps in shared memory.
#pragma once

#include "abi/record.h"
#include "common/noise.cuh"
#include "common/variant.cuh"

namespace trt_sampler {

constexpr int kMaxPicked = 2048;  // past this many strips, walking all of them is as quick
constexpr int kShortList = 128;   // up to here four threads a key sort the list, and one warp trims it
constexpr int kBins = 1024;
constexpr int kStripsPerChunk = kChunk / kStrip;
constexpr int kMaxListedBounds = 4 * kListCapacity;     // they borrow the list up to a vocabulary of 262,144
constexpr int kMaxSharedEdits = 2 * kListCapacity;      // their tallies borrow the list
constexpr int kMaxParameterBytes = 40 * sizeof(uint4);  // with the header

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
};

struct BeamCandidate {
  float cumulative, logprob;
  int token : 24, finish : 8;
};

// Sums are of weights relative to the chunk's own top.
struct alignas(16) ChunkSummary {
  u32 top, raw_top;  // ordered
  float sum, raw_sum;
};

// Which logits a table or a walk is about.
enum View : int { kAdjusted, kRaw };

// The ids that a row holds: all of the vocabulary, or a shard. Tables cover its chunks in full.
struct Span {
  u32 begin, end;
  DEVICE bool holds(u32 id) const { return id >= begin && id < end; }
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
  u32 sums_raw : 1, sums_moment : 1, sums_kept : 1, bounds : 1;  // what the stream works out on the way
  u32 greedy : 1;
  u32 needs_kept : 1;       // the kept set's floor and mass, which a draw alone can often do without
  u32 draws : 1;            // the row's finish starts with a draw
  u32 commits_at_once : 1;  // and has nothing more to do than to commit that token
  u32 is_beam : 1;
  u32 has_preliminaries : 1;  // see finish/lead.cuh
  u32 streams_alone : 1;      // the first block makes a second pass, without the rest of its cluster
  u32 prepares : 1;           // some feature has to see to the row before the stream
  u32 refines : 1;            // see select/refine.cuh
  u32 sums_kept_moment : 1;
  u32 has_table : 1;   // the slot's table of counts is up to date, and the commit has to keep it so
  u32 is_bounded : 1;  // the tables hold upper bounds only: see features/count_penalties.cuh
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

// What the block knows about its row. One thread writes a field, and a barrier comes before any other reads it.
// Keeping this out of registers is what lets the rare paths be calls that spill nothing.
struct alignas(16) Row {
  // A copy of the start of the record.
  Header header;
  char parameters[kMaxParameterBytes - sizeof(Header)];

  alignas(16) const char* logits;  // where id 0 would be
  Span span;
  int dtype, num_chunks;
  int* record;  // null for padding, and for a row that has columns
  int* origin;  // where the parameters were copied from: the record, an engine's record of extra settings, or null
  int slot, entry, node, place, logits_row;
  char* lease;
  int lease_index, error;

  // Adjustments.
  const float* processed;
  const u32 *bitmask, *allowed;
  float* edit_values;
  float shift_top, shift_log;  // what turns a beam's logits into logprobs
  int num_edits;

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
  bool has_draft;  // whether a rule other than the strict one verifies `next_draft`
  int next_draft;
  const char* draft_row;

  // From here on nothing is cleared.
  alignas(16) int drafts[kMaxNodes];             // by node: the token that leads to it
  int path[kMaxNodes];                           // the drafts that lead here
  int8_t parents[kMaxNodes], depths[kMaxNodes];  // by node; the depth is -1 where it is not active

  // What the finish has found.
  Mass whole_mass, whole_moment;  // the second sums each weight times minus its log2
  Softmax raw;
  float raw_entropy;
  Verdict verdict;

  DEVICE u32 at_depth(int kind) const { return kind | depth << 8; }  // a Purpose, as this node's noise takes it
  DEVICE Noise noise(u32 purpose) const { return {header.seed, counter, u32(header.sample), purpose}; }
  DEVICE Softmax softmax() const { return {unordered(tops[kAdjusted]), inverse_temperature}; }
};

struct Scratch {
  union alignas(16) {
    Key list[kListCapacity];
    u32 tallies[kMaxSharedEdits];
    u16 bounds[kMaxListedBounds];
    bool follows[kMaxNodes];
  };
  u32 bins[kBins], coarse_bins[32];
  union alignas(16) {
    u16 picked[kMaxPicked];
    Key scores[kShortList];
    struct {
      u16 taken[kMaxBeams], offered[kMaxBeams], chosen[kMaxBeams];
    } beams;
  };
  u64 by_warp[kWarps];
  int num_listed, num_picked;
  u32 best_score;  // ordered
};

// One allocation with the tables. In a cluster each allocation's address takes instructions to work out, and registers.
struct alignas(16) Fixed {
  Row row;
  Scratch scratch;
  Launch launch;  // a call could reach the kernel's parameter only through L2
};
extern __shared__ Fixed shared_memory[];
DEVICE Row& row() { return shared_memory->row; }
DEVICE Scratch& scratch() { return shared_memory->scratch; }
DEVICE const Launch& shared_launch() { return shared_memory->launch; }

// These are constants in the builds of the kernel that cannot meet them.
DEVICE int depth() { return kServesDrafts ? row().depth : 0; }
DEVICE const char* draft_row() { return kServesDrafts ? row().draft_row : nullptr; }
DEVICE const float* processed_row() { return kServesDrafts ? row().processed : nullptr; }
DEVICE bool has_other_nodes() { return kServesDrafts && row().num_active > 1; }

DEVICE bool is_bounded() { return row().plan.is_bounded; }

// Whether the logits that the draw sees differ from the raw ones.
DEVICE bool is_adjusted() { return row().plan.adjusted | is_bounded(); }

// The tables, unless they spill, and then the edits' values.
DEVICE char* sized_memory() { return reinterpret_cast<char*>(shared_memory + 1); }

// The row's tables. They lie in shared memory, or in the block's lease where the vocabulary is too large for that.
struct Tables {
  char* memory;
  int chunks;

  static __host__ __device__ int chunks_of(int vocab_size) { return (vocab_size + kChunk - 1) / kChunk; }
  static __host__ __device__ int bytes(int chunks) {
    return (chunks * (kBoundsAt + (chunks * kStripsPerChunk > kMaxListedBounds ? 64 : 0) + 8) + 15) / 16 * 16;
  }
  static DEVICE Tables of_row() { return {kTablesSpill ? row().lease : sized_memory(), row().num_chunks}; }

  // By strip: the high half of its ordered maximum. A row that is not adjusted has only the first.
  DEVICE u16* best(View view) const { return at<u16>(64 * view); }
  // By strip: a bit for each token that a bias, penalty or ban touches. By four strips: their first edit's index.
  DEVICE u32* edited() const { return at<u32>(128); }
  DEVICE u32* first_edit() const { return at<u32>(256); }
  DEVICE ChunkSummary* summaries() const { return at<ChunkSummary>(288); }
  // By strip, in fp16: how far its best score can be above its chunk's top. A race over strips needs no list.
  DEVICE u16* bounds() const { return bounds_fit() ? scratch().bounds : at<u16>(kBoundsAt); }
  // By chunk: the sum of each weight times its log2, for the adjusted row and for the raw one.
  DEVICE float2* moments() const { return at<float2>(kBoundsAt + (bounds_fit() ? 0 : 64)); }

 private:
  static constexpr int kBoundsAt = 288 + sizeof(ChunkSummary);
  template <class T>
  DEVICE T* at(int bytes_a_chunk) const {
    return reinterpret_cast<T*>(memory + bytes_a_chunk * chunks);
  }
  DEVICE bool bounds_fit() const { return chunks * kStripsPerChunk <= kMaxListedBounds; }
};

}  // namespace trt_sampler
