// A block's shared memory: its row, scratch space for the selection, and then the tables and the edits.

constexpr int kMaxPicked = 2048;  // past this many strips, walking all of them is as quick
constexpr int kShortList = 128;   // up to here four threads a key sort the list, and one warp trims it
constexpr int kBins = 1024;
constexpr int kMaxListedBounds = 4 * kListCapacity;  // they borrow the list up to a vocabulary of 262,144
constexpr int kMaxSharedEdits = 2 * kListCapacity;   // their tallies borrow the list
constexpr int kMaxRepeats = 1536;                    // past this many, DRY searches the history again

struct Scratch {
  union alignas(16) {
    Key list[kListCapacity];
    u32 tallies[kMaxSharedEdits];
    u16 bounds[kMaxListedBounds];
    bool follows[kMaxNodes];
  };
  union alignas(16) {
    struct {
      union {
        u32 bins[kBins];
        struct {
          float target[kProposalSize], ratios[kMaxNodes];  // see finish/proposals.cuh and finish/rejection.cuh
        } drafts;
      };
      u32 coarse_bins[32];
      union alignas(16) {
        u16 picked[kMaxPicked];
        Key scores[kShortList];
        u32 repeats[kMaxRepeats];
        struct {
          u16 taken[kMaxBeams], offered[kMaxBeams], chosen[kMaxBeams];
        } beams;
      };
    };
    float raws[kListCapacity];  // see select/lazy.cuh
  };
  u64 by_warp[kWarps];
  Kept cutoff;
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

DEVICE const u32* grammar_bitmask(const Launch& launch) {
  return launch.overrides.bitmask + row().logits_row * launch.overrides.bitmask_stride;
}
DEVICE bool is_narrow() { return is_narrow(shared_launch()); }
DEVICE bool has_other_nodes() { return row().num_active > 1; }

// Whether the tables hold only upper bounds on the logits that the draw sees.
DEVICE bool has_upper_bounds() { return row().plan.lazy_penalties || row().plan.has_ceiling; }

// Whether the logits that the draw sees differ from the raw ones.
DEVICE bool is_adjusted() { return row().plan.adjusted || has_upper_bounds(); }
DEVICE bool is_plain() { return !is_adjusted() && !row().plan.tables_in_lease; }

// The tables, if they fit, and then the edits' values.
DEVICE char* sized_memory() { return reinterpret_cast<char*>(shared_memory + 1); }
