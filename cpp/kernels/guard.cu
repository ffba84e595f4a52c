// The guards of trt_sampler/ops/: each makes any rows, and any values of the settings, safe for a kernel of FlashInfer.
//
// Idea:      a cluster of up to 8 blocks takes a row, and each block keeps its tile in registers between the reduction
//            and the write. So a row of up to 131,072 tokens is read once. Before sm_90 one block reads it twice.
// Invariant: the launch's shape follows the row's width alone, and sums are made in a fixed order, so a row's result
//            never depends on its batch.
// Cost:      one launch, one read of the rows, at most one write, and no workspace.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <atomic>

#include "common/cluster.cuh"
#include "kernels/guard.h"

namespace trt_sampler {
namespace {

constexpr int kHeld = 32;  // tokens in a thread's registers
constexpr u32 kTile = kThreads * kHeld;
constexpr int kMaxCluster = 8;
// FlashInfer's rejection loop never ends at p = 0, and its kernels flush denormals to 0.
constexpr float kMinTopP = 1e-20f;
// At p = 1 its radix top-p drops the tail that an fp32 sum cannot see. Each of the three radix passes spends at most
// twice the row's mass, so this p is never reached.
constexpr float kTopPOff = 16.f;

// The row's k, or 0 where it cuts nothing.
DEVICE i64 top_k_of(const Guard& guard, i64 row) {
  const i64 at = row * guard.top_k_stride;
  const i64 top_k = !guard.top_ks           ? guard.top_k
                    : guard.top_ks_are_wide ? reinterpret_cast<const i64*>(guard.top_ks)[at]
                                            : guard.top_ks[at];
  return top_k > 0 && top_k < guard.width ? top_k : 0;
}

DEVICE void write_limits(const Guard& guard, i64 row) {
  const i64 top_k = top_k_of(guard, row);
  const float top_p = guard.top_ps ? guard.top_ps[row * guard.top_p_stride] : guard.top_p;
  if (row < guard.num_offsets)
    guard.first_numbers[row] = guard.offsets[row * guard.offset_stride] * u64{kNumbersPerDraw};
  if (guard.safe_top_k) guard.safe_top_k[row] = top_k ? top_k : guard.top_k_if_off ? guard.top_k_if_off : guard.width;
  if (guard.safe_top_p) guard.safe_top_p[row] = top_p >= 1 ? kTopPOff : fmaxf(top_p, kMinTopP);  // a NaN counts as 0
}

// A thread's part of the kTile tokens from `start` on, in pieces of kWidth adjacent ones.
template <class Type, int kWidth>
struct Tile {
  template <class Element>
  struct alignas(kWidth * sizeof(Element)) Piece {
    Element at[kWidth];
  };
  static constexpr int kPieces = kHeld / kWidth;

  u32 width, start;
  Piece<Type> pieces[kPieces];

  DEVICE u32 id_of(int piece) const { return start + (piece * kThreads + threadIdx.x) * kWidth; }

  // A piece past the row's end reads the last one again. With no branch around them, all loads are in flight at once.
  DEVICE void load(const Type* row) {
    FOR_UNROLLED (piece, kPieces)
      pieces[piece] = *reinterpret_cast<const Piece<Type>*>(row + min(id_of(piece), width - kWidth));
  }

  template <class Visit>
  DEVICE void for_each(Visit visit) const {
    FOR_UNROLLED (piece, kPieces)
      FOR_UNROLLED (index, kWidth) visit(float(pieces[piece].at[index]), id_of(piece) + index, id_of(piece) < width);
  }

  // Writes `convert(value, id)` for each token of the row.
  template <class Element, class Convert>
  DEVICE void store(Element* row, Convert convert) const {
    FOR_UNROLLED (piece, kPieces) {
      Piece<Element> result;
      FOR_UNROLLED (index, kWidth) result.at[index] = convert(pieces[piece].at[index], id_of(piece) + index);
      if (id_of(piece) < width) *reinterpret_cast<Piece<Element>*>(row + id_of(piece)) = result;
    }
  }
};

// A block's share of a row: every `cluster.size`-th tile. The host gives each block at least one.
template <class Type, int kWidth>
struct Share {
  Cluster cluster;
  Tile<Type, kWidth> tile;

  DEVICE explicit Share(const Guard& guard) { tile.width = guard.width; }

  // Calls `visit(value, id, is_in_row)`, and leaves the last tile in the registers.
  template <class Visit>
  DEVICE void read(const Type* row, Visit visit) {
#pragma unroll 1
    for (tile.start = cluster.rank * kTile;; tile.start += cluster.size * kTile) {
      tile.load(row);
      tile.for_each(visit);
      if (tile.start + cluster.size * kTile >= tile.width) return;
    }
  }

  // Follows `read` of the same row, and goes back from the tile that it left.
  template <class Element, class Convert>
  DEVICE void write(const Type* row, Element* out, Convert convert) {
#pragma unroll 1
    for (bool is_held = true;; tile.start -= cluster.size * kTile, is_held = false) {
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
  DEVICE float peak_of(const Type* row) {
    float peak = -INFINITY;
    read(row, [&](float logit, u32, bool) { peak = max_or_nan(peak, logit); });
    return unordered(greatest<0>(ordered(peak)));
  }

  DEVICE void leave() const {
    if (cluster.size > 1) Cluster::part();
  }
};

template <class Type>
DEVICE const Type* row_of(const Guard& guard) {
  return static_cast<const Type*>(guard.rows) + blockIdx.x * guard.stride;
}

template <class Element>
DEVICE Element* out_of(const Guard& guard) {
  return static_cast<Element*>(guard.out) + blockIdx.x * guard.width;
}

// kLimit and kMarkBadRows, which take a thread for each row. A stand-in has all of its mass at token 0.
__global__ void per_row_kernel(const __grid_constant__ Guard guard) {
  admit_next_kernel();
  await_previous_kernel();
  const i64 row = static_cast<i64>(blockIdx.x) * blockDim.x + threadIdx.x;
  if (row >= guard.num_rows) return;
  if (guard.job == Guard::kLimit) return write_limits(guard, row);
  if (!guard.is_bad[row]) return;
  if (guard.tokens) guard.tokens[row] = -1;
  if (guard.out) static_cast<float*>(guard.out)[row * guard.width] = 0;
}

template <class Type, int kWidth>
__global__ void __launch_bounds__(kThreads, 2) normalize_kernel(const __grid_constant__ Guard guard) {
  await_previous_kernel();
  Share<Type, kWidth> share(guard);
  const Type* row = row_of<Type>(guard);
  float sum = 0, least = 0;
  share.read(row, [&](float weight, u32, bool is_in_row) {
    sum += is_in_row ? weight : 0.f;
    least = fminf(least, weight);
  });
  const float total = share.total(least < 0 ? NAN : sum);
  const bool is_good = total > 0 && total < INFINITY;
  // An exact power of two first brings the total to where its reciprocal is a normal number.
  const float lift = total < 0x1p-60f ? 0x1p64f : total > 0x1p60f ? 0x1p-64f : 1.f, inverse = 1 / (total * lift);
  share.write(row, out_of<float>(guard), [&](Type value, u32 id) {
    return is_good ? fmaf(float(value) * lift, inverse, 0.f) : id ? 0.f : 1.f;  // adding 0 turns -0 into 0
  });
  share.leave();
  if (!threadIdx.x && !share.cluster.rank) guard.is_bad[blockIdx.x] = !is_good, write_limits(guard, blockIdx.x);
}

template <class Type, int kWidth>
__global__ void __launch_bounds__(kThreads, 2) scale_kernel(const __grid_constant__ Guard guard) {
  await_previous_kernel();
  Share<Type, kWidth> share(guard);
  const Type* row = row_of<Type>(guard);
  const float temperature =
      guard.temperatures ? guard.temperatures[blockIdx.x * guard.temperature_stride] : guard.temperature;
  const float peak = share.peak_of(row);
  const bool is_greedy = !(temperature >= kColdest), is_bad = !isfinite(peak);
  float* out = out_of<float>(guard);
  // All of the cluster takes the same branch, so the barrier inside is safe.
  if (is_bad || is_greedy) {
    u32 best = ~0u;
    share.read(row,
               [&](float logit, u32 id, bool is_in_row) { best = is_in_row && logit == peak ? min(best, id) : best; });
    best = is_bad ? 0 : ~share.template greatest<1>(~best);
    share.write(row, out, [&](Type, u32 id) { return id == best ? 0.f : -INFINITY; });
  } else {
    const float inverse = 1 / fminf(temperature, kHottest);
    share.write(row, out, [&](Type value, u32) { return (float(value) - peak) * inverse; });
  }
  share.leave();
  if (!threadIdx.x && !share.cluster.rank) guard.is_bad[blockIdx.x] = is_bad;
}

template <class Type, int kWidth>
__global__ void __launch_bounds__(kThreads, 2) mask_bad_rows_kernel(const __grid_constant__ Guard guard) {
  await_previous_kernel();
  Share<Type, kWidth> share(guard);
  const Type* row = row_of<Type>(guard);
  const bool is_bad = !isfinite(share.peak_of(row));
  if (is_bad || !top_k_of(guard, blockIdx.x))
    share.write(row, out_of<Type>(guard), [&](Type value, u32) { return is_bad ? Type(-INFINITY) : value; });
  share.leave();
}

using Kernel = void (*)(Guard);

template <class Type, int kWidth>
Kernel kernel_for(int job) {
  if (job == Guard::kNormalize) return normalize_kernel<Type, kWidth>;
  return job == Guard::kScale ? scale_kernel<Type, kWidth> : mask_bad_rows_kernel<Type, kWidth>;
}

template <int kWidth>
Kernel kernel_for(const Guard& guard) {
  if (guard.dtype == kBfloat16) return kernel_for<__nv_bfloat16, kWidth>(guard.job);
  return guard.dtype == kFloat16 ? kernel_for<__half, kWidth>(guard.job) : kernel_for<float, kWidth>(guard.job);
}

// The same as runs_hopper_code(), which is too slow to ask for every launch.
cudaError_t find_hopper(int device, bool& is_hopper_or_later) {
  constexpr int kRemembered = 64;
  static std::atomic<int> known[kRemembered];  // 0 until it is asked, and then 1 + the answer
  int answer = device < kRemembered ? known[device].load(std::memory_order_relaxed) : 0;
  if (!answer) {
    TRY(runs_hopper_code(per_row_kernel, device, answer));
    ++answer;
    if (device < kRemembered) known[device].store(answer, std::memory_order_relaxed);
  }
  is_hopper_or_later = answer == 2;
  return cudaSuccess;
}

}  // namespace

cudaError_t launch_guard(const Guard& guard, int device, cudaStream_t stream) {
  if (guard.num_rows < 1 || std::max(guard.num_rows, guard.width) > INT_MAX) return cudaErrorInvalidValue;
  bool is_hopper_or_later;
  TRY(find_hopper(device, is_hopper_or_later));
  const auto divided = [](i64 count, i64 by) { return static_cast<u32>((count + by - 1) / by); };
  Kernel kernel = per_row_kernel;
  dim3 grid(divided(guard.num_rows, 128)), block(128);
  if (guard.job != Guard::kLimit && guard.job != Guard::kMarkBadRows) {
    // The fewest blocks that leave each as few tiles as a full cluster would.
    const u32 tiles = divided(guard.width, kTile), tiles_each = divided(tiles, is_hopper_or_later ? kMaxCluster : 1);
    kernel = guard.width % 4 ? kernel_for<1>(guard) : kernel_for<4>(guard);
    grid = dim3(guard.num_rows, divided(tiles, tiles_each)), block = dim3(kThreads);
  }
  return launch_overlapped(kernel, {grid, block, 0, stream}, is_hopper_or_later, guard);
}

}  // namespace trt_sampler
