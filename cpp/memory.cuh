// What a block keeps in shared memory, and the workspace in global memory that stands behind it.
#pragma once

#include "noise.cuh"

namespace trt_sampler {

constexpr int kListCapacity = 2048;  // bounds every "best n"; args.py holds the limits to it
constexpr int kMaxPicked = 2048;     // past this many strips, walking all of them is as quick
constexpr int kMaxNodes = 128;
constexpr int kMaxBeams = 1024;
constexpr int kMaxSharedEdits = 2 * kListCapacity;  // their tallies borrow the list

// A token, with what commit needs to know about it.
struct Pick {
  int token, finish;
  float logprob, raw_logprob;
  int rank;
};

// What one node decided. Under block verification a node learns only later whether its draft went on.
struct Verdict {
  Pick own, draft;
  int error;
  int can_stop;
  int num_candidates;  // of a beam
};

struct BeamCandidate {
  float cumulative, logprob;
  int token : 24, finish : 8;
};

struct ChunkSummary {
  u32 top, raw_top;                // ordered
  float sum, raw_sum, raw_moment;  // of weights relative to that top
};

// Which logits a table or a walk is about.
enum View : int { kAdjusted, kRaw };

// Tables by strip. They lie in shared memory, or in the block's lease where the vocabulary is too large.
struct Tables {
  u32* edited;      // a bit for each token that a bias, penalty or ban touches
  u32* first_edit;  // for each four strips, the index of their first edit
  ChunkSummary* chunks;
  u16* best[2];  // by View: the high half of the strip's ordered maximum
  u8* lifts;

  static __host__ __device__ int num_chunks(int vocab_size) { return (vocab_size + kChunk - 1) / kChunk; }
  static __host__ __device__ int bytes(int vocab_size) {
    return (num_chunks(vocab_size) * (32 * (4 + 1 + 2 + 2 + 1) + sizeof(ChunkSummary)) + 15) / 16 * 16;
  }
  static DEVICE Tables at(char* memory, int vocab_size) {
    const int strips = 32 * num_chunks(vocab_size);
    return {reinterpret_cast<u32*>(memory),
            reinterpret_cast<u32*>(memory + 4 * strips),
            reinterpret_cast<ChunkSummary*>(memory + 10 * strips),
            {reinterpret_cast<u16*>(memory + 5 * strips), reinterpret_cast<u16*>(memory + 7 * strips)},
            reinterpret_cast<u8*>(memory + 9 * strips)};
  }
};

// The ids that a row holds: all of the vocabulary, or a shard.
struct Span {
  int begin, end;
  DEVICE bool holds(int id) const { return id >= begin && id < end; }
  DEVICE int first_strip() const { return begin / kStrip; }
  DEVICE int end_strip() const { return (end + kStrip - 1) / kStrip; }
  DEVICE int first_chunk() const { return begin / kChunk; }
  DEVICE int end_chunk() const { return (end + kChunk - 1) / kChunk; }
};

// What the block knows about its row. One thread writes a field, and a barrier comes before any other reads it.
struct Row {
  Header header;  // a copy
  int* record;
  int slot, entry, node, place;
  bool active;   // false for padding, a finished sequence, or a node behind a draft that is no token
  bool streams;  // whether the logits are needed at all
  int error;

  const char* logits;  // where id 0 would be
  int dtype;
  Span span;
  Tables tables;
  char* lease;

  // Adjustments.
  bool adjusted, has_edits, shifted;
  const float *processed, *embedding_bias;
  const u32 *bitmask, *allowed;
  float shift_top, shift_log;  // what turns a beam's logits into logprobs
  float* edit_values;

  // The draw.
  bool greedy, needs_kept, sums_kept, sums_raw;
  float inverse_temperature, raw_inverse_temperature;
  int score_flags;
  int given_token;
  Noise noise;
  int lifts_purpose;  // of the noise that the lifts were made from, or -1

  // Drafts.
  int depth, position;  // drafts before this node; index of its token
  int rule, num_active, next_draft;
  const char* draft_row;
  int drafts[kMaxNodes], path[kMaxNodes];        // the token that leads to each node; those that lead here
  int8_t parents[kMaxNodes], depths[kMaxNodes];  // by node; the depth is -1 where it is not active
};

struct Scratch {
  union alignas(16) {
    Key list[kListCapacity];
    u32 tallies[kMaxSharedEdits];
    Verdict verdicts[kMaxNodes];
  };
  u32 bins[kThreads];
  union {
    struct {
      u16 picked[kMaxPicked];
      u32 bins_high[kThreads];
    };
    struct {
      u16 taken[kMaxBeams], offered[kMaxBeams], chosen[kMaxBeams];
    } beams;
  };
  int num_listed, num_picked;
  Key best;
};

[[maybe_unused]] static __shared__ Row row;
[[maybe_unused]] static __shared__ Scratch scratch;
extern __shared__ uint4 dynamic_memory[];  // the tables, unless they spill, and then the edits' values

// The workspace: a lock for each lease, then the arrays below, then the leases.
DEVICE Verdict* verdicts_of(const Launch& launch, int slot) {
  return reinterpret_cast<Verdict*>(launch.workspace + launch.verdicts_at) + static_cast<i64>(slot) * launch.max_nodes;
}
DEVICE float* ratios_of(const Launch& launch, int slot) {
  return reinterpret_cast<float*>(launch.workspace + launch.ratios_at) + static_cast<i64>(slot) * launch.max_nodes;
}
DEVICE BeamCandidate* beam_candidates_of(const Launch& launch, int slot) {
  return reinterpret_cast<BeamCandidate*>(launch.workspace + launch.beam_candidates_at) +
         static_cast<i64>(slot) * launch.max_beam_candidates;
}

// A lease is overflow room for one block: spilled tables, then edit values and tallies. There is one for each
// block that can be resident at once, so the search ends. Called by one thread.
DEVICE void take_lease(const Launch& launch) {
  int* locks = reinterpret_cast<int*>(launch.workspace);
  int index = blockIdx.x % launch.num_leases;
  while (atomicCAS(locks + index, 0, 1)) index = (index + 1) % launch.num_leases;
  __threadfence();
  row.lease = launch.workspace + launch.leases_at + index * launch.lease_bytes;
}

DEVICE void return_lease(const Launch& launch) {
  __syncthreads();  // no thread may still be using it
  if (threadIdx.x || !row.lease) return;
  __threadfence();
  atomicExch(
      reinterpret_cast<int*>(launch.workspace) + (row.lease - launch.workspace - launch.leases_at) / launch.lease_bytes,
      0);
}

}  // namespace trt_sampler
