// The guards of trt_sampler/ops/: each makes any rows, and any values of the settings, safe for a kernel of FlashInfer.
//
// Idea:      a cluster of up to 8 blocks takes a row, and each block keeps its tile in registers between the reduction
//            and the write. So a row of up to 131,072 tokens is read once. Before sm_90 one block reads it twice.
// Invariant: the launch's shape follows the row's width alone, and sums are made in a fixed order, so a row's result
//            never depends on its batch.
// Cost:      one launch, one read of the rows, at most one write, and no workspace.
#include <algorithm>
#include <atomic>

#include "common/cluster.cuh"
#include "common/export.h"

namespace trt_sampler {

// A tensor with a value for each row, or else one number. `bytes` is the size of the tensor's elements.
struct PerRow {
  const char* values;
  i64 stride, bytes;
  double number;
};

// trt_sampler/ops/guard.py packs this, and says what each job does. Every field has 8 bytes.
struct Guard {
  enum Job : i64 { kLimit, kNormalize, kScale, kMend };

  Job job;
  i64 device;
  cudaStream_t stream;
  i64 num_rows, width;
  const void* rows;   // if the width is a multiple of 4, each row is aligned to 4 elements
  i64 stride, dtype;  // the stride counts elements
  void* masked;       // dense, in the rows' dtype; may be null for kScale
  float* out;         // dense
  i64 filters_make_greedy;
  PerRow temperature, top_k, top_p;
  i64 top_k_if_off;
  double top_p_if_zero;
  const i64* offsets;
  i64 offset_stride, num_offsets;
  int* safe_top_k;  // these three may be null
  float* safe_top_p;
  u64* first_numbers;
};

namespace {

constexpr int kHeld = 32;  // tokens in a thread's registers
constexpr u32 kTile = kThreads * kHeld;
constexpr int kMaxCluster = 8;
// trt_sampler/ops/twins.py gives the reasons for these two.
constexpr float kMinTopP = 1e-20f, kTopPOff = 16.f;
constexpr u64 kNumbersPerDraw = 256;  // more than a rejection loop consumes, so that consecutive offsets share none

struct Bfloat16 {
  static constexpr u16 kMinusInfinity = 0xff80;
  using Bits = u16;
  static DEVICE float widen(Bits bits) { return __uint_as_float(static_cast<u32>(bits) << 16); }
};

struct Float16 {
  static constexpr u16 kMinusInfinity = 0xfc00;
  using Bits = u16;
  static DEVICE float widen(Bits bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

struct Float32 {
  static constexpr u32 kMinusInfinity = 0xff800000u;
  using Bits = u32;
  static DEVICE float widen(Bits bits) { return __uint_as_float(bits); }
};

DEVICE float float_of(const PerRow& setting, i64 row) {
  return setting.values ? *reinterpret_cast<const float*>(setting.values + row * setting.stride)
                        : static_cast<float>(setting.number);
}

DEVICE i64 integer_of(const PerRow& setting, i64 row) {
  if (!setting.values) return static_cast<i64>(setting.number);
  const char* value = setting.values + row * setting.stride;
  return setting.bytes == 8 ? *reinterpret_cast<const i64*>(value) : *reinterpret_cast<const int*>(value);
}

DEVICE bool cuts(i64 top_k, i64 width) { return top_k > 0 && top_k < width; }

DEVICE void write_limits(const Guard& guard, i64 row) {
  const i64 top_k = integer_of(guard.top_k, row);
  const float top_p = float_of(guard.top_p, row);
  if (row < guard.num_offsets) guard.first_numbers[row] = guard.offsets[row * guard.offset_stride] * kNumbersPerDraw;
  if (guard.safe_top_k) guard.safe_top_k[row] = cuts(top_k, guard.width) ? top_k : guard.top_k_if_off;
  if (guard.safe_top_p)
    guard.safe_top_p[row] = top_p <= kMinTopP ? static_cast<float>(guard.top_p_if_zero) : top_p < 1 ? top_p : kTopPOff;
}

// A thread's part of the kTile tokens from `start` on, in pieces of kWidth adjacent ones.
template <class Type, int kWidth>
struct Tile {
  using Bits = typename Type::Bits;
  template <class Element>
  struct alignas(kWidth * sizeof(Element)) Piece {
    Element at[kWidth];
  };
  static constexpr int kPieces = kHeld / kWidth;

  u32 width, start;
  Piece<Bits> pieces[kPieces];

  DEVICE u32 id_of(int piece) const { return start + (piece * kThreads + threadIdx.x) * kWidth; }

  // A piece past the row's end reads the last one again. With no branch around them, all loads are in flight at once.
  DEVICE void load(const Bits* row) {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece)
      pieces[piece] = *reinterpret_cast<const Piece<Bits>*>(row + min(id_of(piece), width - kWidth));
  }

  template <class Visit>
  DEVICE void for_each(Visit visit) const {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece)
#pragma unroll
      for (int index = 0; index < kWidth; ++index)
        visit(Type::widen(pieces[piece].at[index]), id_of(piece) + index, id_of(piece) < width);
  }

  // Writes `convert(bits, id)` for each token of the row.
  template <class Element, class Convert>
  DEVICE void store(Element* row, Convert convert) const {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      Piece<Element> result;
#pragma unroll
      for (int index = 0; index < kWidth; ++index)
        result.at[index] = convert(pieces[piece].at[index], id_of(piece) + index);
      if (id_of(piece) < width) *reinterpret_cast<Piece<Element>*>(row + id_of(piece)) = result;
    }
  }
};

// A block's share of a row: every `cluster.size`-th tile. The host gives each block at least one.
template <class Type, int kWidth>
struct Share {
  using Bits = typename Type::Bits;

  Cluster cluster;
  Tile<Type, kWidth> tile;

  DEVICE explicit Share(const Guard& guard) { tile.width = guard.width; }

  // Calls `visit(value, id, is_in_row)`, and leaves the last tile in the registers.
  template <class Visit>
  DEVICE void read(const Bits* row, Visit visit) {
#pragma unroll 1
    for (tile.start = cluster.rank * kTile;; tile.start += cluster.size * kTile) {
      tile.load(row);
      tile.for_each(visit);
      if (tile.start + cluster.size * kTile >= tile.width) return;
    }
  }

  // Follows `read`, and goes back from the tile that it left, which `is_held` if it was read from this `row`.
  template <class Element, class Convert>
  DEVICE void write(const Bits* row, bool is_held, Element* out, Convert convert) {
#pragma unroll 1
    for (;; tile.start -= cluster.size * kTile, is_held = false) {
      if (!is_held) tile.load(row);
      tile.store(out, convert);
      if (tile.start == cluster.rank * kTile) return;
    }
  }

  // Gives each lane the results of four of the cluster's warps, or zeros. Each use has a `kRound` of its own, since
  // another block may still be reading the one before.
  template <int kRound>
  DEVICE uint4 exchange(u32 of_warp) const {
    static_assert(kWarps == 16 && kMaxCluster == 8);
    __shared__ uint4 results[kWarps / 4];
    if (!lane()) reinterpret_cast<u32*>(results)[threadIdx.x / 32] = of_warp;
    if (cluster.size == 1) {
      __syncthreads();
      return lane() < 4 ? results[lane() % 4] : uint4{};
    }
    Cluster::share();
    const u32 rank = lane() / 4;
    return Cluster::read(&results[lane() % 4], min(rank, cluster.size - 1), rank < cluster.size);
  }

  template <int kRound>
  DEVICE u32 greatest(u32 own) const {
    const uint4 four = exchange<kRound>(Max::in_warp(own));
    return Max::in_warp(max(max(four.x, four.y), max(four.z, four.w)));
  }

  DEVICE float total(float own) const {
    const uint4 four = exchange<0>(__float_as_uint(Sum::in_warp(own)));
    return Sum::in_warp((__uint_as_float(four.x) + __uint_as_float(four.y)) +
                        (__uint_as_float(four.z) + __uint_as_float(four.w)));
  }

  // The row's maximum. It is not finite for a bad row.
  DEVICE float peak_of(const Bits* row) {
    float peak = -INFINITY;
    read(row, [&](float logit, u32, bool) { peak = max_or_nan(peak, logit); });
    return unordered(greatest<0>(ordered(peak)));
  }

  DEVICE void leave() const {
    if (cluster.size > 1) Cluster::part();
  }
};

template <class Bits>
DEVICE const Bits* row_of(const Guard& guard) {
  return static_cast<const Bits*>(guard.rows) + blockIdx.x * guard.stride;
}

__global__ void limit_kernel(const __grid_constant__ Guard guard) {
  admit_next_kernel();
  await_previous_kernel();
  const i64 row = static_cast<i64>(blockIdx.x) * blockDim.x + threadIdx.x;
  if (row < guard.num_rows) write_limits(guard, row);
}

template <class Type, int kWidth>
__global__ void __launch_bounds__(kThreads, 2) normalize_kernel(const __grid_constant__ Guard guard) {
  using Bits = typename Type::Bits;
  await_previous_kernel();
  Share<Type, kWidth> share(guard);
  const Bits* row = row_of<Bits>(guard);
  float sum = 0, least = 0;
  share.read(row, [&](float weight, u32, bool is_in_row) {
    sum += is_in_row ? weight : 0.f;
    least = fminf(least, weight);
  });
  const float total = share.total(least < 0 ? NAN : sum);
  const bool is_good = total > 0 && total < INFINITY;
  // An exact power of two first brings the total to where its reciprocal is a normal number.
  const float lift = total < 0x1p-60f ? 0x1p64f : total > 0x1p60f ? 0x1p-64f : 1.f, inverse = 1 / (total * lift);
  share.write(row, true, guard.out + blockIdx.x * guard.width, [&](Bits bits, u32 id) {
    return is_good ? fmaf(Type::widen(bits) * lift, inverse, 0.f) : id ? 0.f : 1.f;  // adding 0 turns -0 into 0
  });
  share.leave();
  if (!threadIdx.x && !share.cluster.rank) write_limits(guard, blockIdx.x);
}

template <class Type, int kWidth>
__global__ void __launch_bounds__(kThreads, 2) scale_kernel(const __grid_constant__ Guard guard) {
  using Bits = typename Type::Bits;
  await_previous_kernel();
  Share<Type, kWidth> share(guard);
  const Bits* row = row_of<Bits>(guard);
  const float temperature = float_of(guard.temperature, blockIdx.x), top_p = float_of(guard.top_p, blockIdx.x);
  const i64 top_k = integer_of(guard.top_k, blockIdx.x);
  const float peak = share.peak_of(row);
  const bool is_greedy = !(temperature >= kColdest) || (guard.filters_make_greedy && (top_k == 1 || top_p <= kMinTopP));
  const bool is_bad = !isfinite(peak);
  float* out = guard.out + blockIdx.x * guard.width;
  // All of the cluster takes the same branch, so the barrier inside is safe.
  if (is_bad || is_greedy) {
    u32 best = ~0u;
    share.read(row,
               [&](float logit, u32 id, bool is_in_row) { best = is_in_row && logit == peak ? min(best, id) : best; });
    best = is_bad ? 0 : ~share.template greatest<1>(~best);
    share.write(row, true, out, [&](Bits, u32 id) { return id == best ? 0.f : -INFINITY; });
  } else {
    const bool is_masked = guard.masked && cuts(top_k, guard.width);
    const float inverse = 1 / fminf(temperature, kHottest);
    share.write(is_masked ? static_cast<const Bits*>(guard.masked) + blockIdx.x * guard.width : row, !is_masked, out,
                [&](Bits bits, u32) { return (Type::widen(bits) - peak) * inverse; });
  }
  share.leave();
}

template <class Type, int kWidth>
__global__ void __launch_bounds__(kThreads, 2) mend_kernel(const __grid_constant__ Guard guard) {
  using Bits = typename Type::Bits;
  await_previous_kernel();
  Share<Type, kWidth> share(guard);
  const Bits* row = row_of<Bits>(guard);
  const i64 top_k = integer_of(guard.top_k, blockIdx.x);
  const bool is_bad = !isfinite(share.peak_of(row));
  if (is_bad || !cuts(top_k, guard.width))
    share.write(row, true, static_cast<Bits*>(guard.masked) + blockIdx.x * guard.width,
                [&](Bits bits, u32) { return is_bad ? Bits{Type::kMinusInfinity} : bits; });
  share.leave();
}

using Kernel = void (*)(Guard);

template <class Type, int kWidth>
Kernel kernel_for(Guard::Job job) {
  if (job == Guard::kNormalize) return normalize_kernel<Type, kWidth>;
  return job == Guard::kScale ? scale_kernel<Type, kWidth> : mend_kernel<Type, kWidth>;
}

template <int kWidth>
Kernel kernel_for(const Guard& guard) {
  if (guard.dtype == kBfloat16) return kernel_for<Bfloat16, kWidth>(guard.job);
  return guard.dtype == kFloat16 ? kernel_for<Float16, kWidth>(guard.job) : kernel_for<Float32, kWidth>(guard.job);
}

// Whether the current device has clusters, and runs code that was compiled for them.
cudaError_t find_hopper(int device, bool& is_hopper_or_later) {
  constexpr int kRemembered = 64;
  static std::atomic<int> known[kRemembered];  // 0 until it is asked, and then 1 + the answer
  int answer = device < kRemembered ? known[device].load(std::memory_order_relaxed) : 0;
  if (!answer) {
    int has_clusters;
    cudaFuncAttributes attributes;
    if (const cudaError_t error = cudaDeviceGetAttribute(&has_clusters, cudaDevAttrClusterLaunch, device)) return error;
    if (const cudaError_t error = cudaFuncGetAttributes(&attributes, limit_kernel)) return error;
    answer = 1 + (has_clusters && attributes.ptxVersion >= 90);
    if (device < kRemembered) known[device].store(answer, std::memory_order_relaxed);
  }
  is_hopper_or_later = answer == 2;
  return cudaSuccess;
}

cudaError_t launch_guard(const Guard& guard) {
  bool is_hopper_or_later;
  if (const cudaError_t error = find_hopper(guard.device, is_hopper_or_later)) return error;
  const auto divided = [](i64 count, i64 by) { return static_cast<u32>((count + by - 1) / by); };
  Kernel kernel = limit_kernel;
  dim3 grid(divided(guard.num_rows, 128)), block(128);
  if (guard.job != Guard::kLimit) {
    // The fewest blocks that leave each as few tiles as a full cluster would.
    const u32 tiles = divided(guard.width, kTile), tiles_each = divided(tiles, is_hopper_or_later ? kMaxCluster : 1);
    kernel = guard.width % 4 ? kernel_for<1>(guard) : kernel_for<4>(guard);
    grid = dim3(guard.num_rows, divided(tiles, tiles_each)), block = dim3(kThreads);
  }
  cudaLaunchAttribute attributes[] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                      {cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;  // see await_previous_kernel()
  attributes[1].val.clusterDim = {1, grid.y, 1};
  const cudaLaunchConfig_t config{grid, block, 0, guard.stream, attributes, is_hopper_or_later ? 1u + (grid.y > 1) : 0};
  return cudaLaunchKernelEx(&config, kernel, guard);
}

}  // namespace

// The loader compares this with the size of what it packs.
TRT_SAMPLER_EXPORT int trt_sampler_guard_bytes() { return sizeof(Guard); }

TRT_SAMPLER_EXPORT int trt_sampler_guard(const Guard* guard) {
  if (std::min(guard->num_rows, guard->width) < 1 || std::max(guard->num_rows, guard->width) > INT_MAX)
    return cudaErrorInvalidValue;
  return on_device(guard->device, [&] { return launch_guard(*guard); });
}

}  // namespace trt_sampler
