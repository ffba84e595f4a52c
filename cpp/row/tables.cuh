// What the stream notes about each strip and chunk of a row. The tables lie in shared memory, or in the block's lease
// where the vocabulary is too large for that.

// Sums are of weights relative to the chunk's own top.
struct alignas(16) ChunkSummary {
  u32 top, raw_top;  // ordered
  float sum, raw_sum;
};

struct Tables {
  char* memory;
  int chunks;

  static __host__ __device__ int chunks_of(int vocab_size) { return (vocab_size + kChunk - 1) / kChunk; }
  static __host__ __device__ int bytes(int chunks) {
    return (chunks * (kBoundsAt + (chunks * kStripsPerChunk > kMaxListedBounds ? 64 : 0) + 8) + 15) / 16 * 16;
  }
  // Where the tables are known to lie in shared memory, the compiler reaches them with fewer instructions.
  static DEVICE Tables of_row(View view = kAdjusted) {
    return {view == kPlain ? sized_memory() : row().tables, row().num_chunks};
  }

  // By strip: the high half of its ordered maximum. A row that is not adjusted has only the first.
  DEVICE u16* best(View view) const { return at<u16>(64 * view); }
  // By strip: a bit for each token that a bias, penalty or ban touches. By four strips: their first edit's index.
  DEVICE u32* edited() const { return at<u32>(128); }
  DEVICE u32* first_edit() const { return at<u32>(256); }
  DEVICE ChunkSummary* summaries() const { return at<ChunkSummary>(288); }
  // By strip, in fp16: how far its best score can be above its chunk's top. They borrow the table that is spare, or in
  // an adjusted row the list.
  DEVICE u16* bounds(bool adjusted) const {
    return !adjusted ? best(kRaw) : bounds_fit() ? scratch().bounds : at<u16>(kBoundsAt);
  }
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
