// What a feature is to the kernel: a struct of parameters in the record, a bit of the header's flags, and traits.
//
// The stages name few features. They ask for the mask of a trait, or call a method on each feature that has the trait
// and is switched on. A feature with no traits of its own is therefore off every shortcut, and cannot be ignored.

struct Trait {
  enum : u32 {
    kEdits = 1,          // mark(touch) calls touch(id, tally) for each token that it changes or bans
    kPenalizes = 2,      // penalize(id, value, tally) gives the new value of each token that any feature marked
    kChangesValues = 4,  // it adds to logits or scales them, so a beam needs its logprobs first
    kWarps = 8,          // a greedy row goes without it
    kFilters = 16,       // it narrows the kept set
    kRaisesFloor = 32,   // floor(top) is the least key that it keeps, before top-k
    kSuitsShards = 64,   // a filter that can be applied to the shards' best k tokens
    kFast = 128,         // it asks nothing of the plan that the fast plan lacks
    kExpires = 256,      // has_expired(position) says that it no longer matters
    kFromTensors = 512,  // settle(vocab_size) says what its unchecked parameters amount to
    kInEngines = 1024,   // an engine's record of extra settings may have it
    kPrepares = 2048,    // the whole block calls prepare() before the stream, and then passes a barrier
    kRefines = 4096,     // refine(set) narrows the kept set that top-p left: see select/refine.cuh
    kNeedsEntropy = 8192,
  };
};

// What settle() returns.
enum Use { kOff, kOn, kGreedy };

// The usual kinds of feature.
constexpr u32 kBan = Trait::kEdits;
constexpr u32 kPenalty = Trait::kEdits | Trait::kPenalizes | Trait::kChangesValues;
constexpr u32 kFilter = Trait::kWarps | Trait::kFilters;
constexpr u32 kLateFilter = kFilter | Trait::kRefines | Trait::kFromTensors;

// Features are numbered in the order in which features/all.cuh includes them.
template <int kIndex>
struct Listed;
template <class F>
struct Place;
constexpr int kFirstCount = __COUNTER__ + 1;

template <>
struct Listed<-1> {
  static constexpr int kEnd = sizeof(Header);
};

template <class F, int kIndex, u32 kTraits_>
struct Listing {
  using Feature = F;
  static constexpr Flags kFlag = Flags{1} << kIndex;
  static constexpr u32 kTraits = kTraits_;
  static constexpr int kOffset = (Listed<kIndex - 1>::kEnd + alignof(F) - 1) / alignof(F) * alignof(F);
  static constexpr int kEnd = kOffset + (std::is_empty_v<F> ? 0 : sizeof(F));
  static_assert(kIndex < 64 && kEnd <= kMaxParameterBytes);
};

// Follows a feature's struct. `name` is that of its files.
#define TRT_SAMPLER_FEATURE(F, name, traits) TRT_SAMPLER_FEATURE_AT(F, name, traits, __COUNTER__ - kFirstCount)
#define TRT_SAMPLER_FEATURE_AT(F, name, traits, index) \
  template <>                                          \
  struct Place<F> : Listing<F, index, traits> {        \
    static constexpr const char* kName = name;         \
  };                                                   \
  template <>                                          \
  struct Listed<index> : Place<F> {}

template <class F>
constexpr Flags kFlag = Place<F>::kFlag;

// Whether the feature is switched on for this row.
template <class F>
DEVICE bool has() {
  return row().header.flags & kFlag<F>;
}

template <class F>
DEVICE F& parameters(void* record = &row()) {
  return *reinterpret_cast<F*>(static_cast<char*>(record) + Place<F>::kOffset);
}
