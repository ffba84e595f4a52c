// The enums and constants that the kernels share with trt_sampler/layout.py.
//
// Each list in abi/ makes its declarations, and host/binding.cu describes the same list to Python, which refuses a
// library that differs from it.
#pragma once

#include <cstdint>

namespace trt_sampler {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = unsigned long long;
using i64 = long long;

// clang-format off
#define TRT_SAMPLER_ENUMS(ENUM, X)                                                                                     \
  ENUM(FinishReason, X(END_ID, 1) X(STOP_WORDS, 2) X(LENGTH, 3) X(CANCELLED, 4) X(ERROR, 5) X(REPETITION, 6))          \
  ENUM(RowError, X(RAW_NOT_FINITE, 1) X(ADJUSTED_NOT_FINITE, 2) X(NOTHING_LEFT, 3) X(MISPLACED, 4) X(NEEDS_GATHER, 5)  \
                 X(UNPROCESSED, 6) X(OUT_OF_RANGE, 7))                                                                 \
  ENUM(Score, X(LOGPROBS, 1) X(TEMPERED, 2) X(PROCESSED, 4) X(RAW_LOGPROB, 8) X(ENTROPY, 16) X(KEPT_IDS, 32)           \
              X(LOGITS, 64) X(ADJUSTED, 128))                                                                          \
  ENUM(EarlyStopping, X(HEURISTIC, 0) X(WHEN_FULL, 1) X(NEVER, 2))                                                     \
  ENUM(MassBase, X(FILTERED, 0) X(TOP_K, 1) X(ROW, 2))                                                                 \
  ENUM(Purpose, X(TARGET, 0) X(DRAFT, 1) X(ACCEPTANCE, 2) X(RESIDUAL, 3) X(XTC, 4) X(WATERMARK, 5))                    \
  ENUM(Acceptance, X(STRICT, 0) X(REJECTION, 1) X(BLOCK, 2) X(RELAXED, 3))                                             \
  ENUM(Mode, X(SAMPLE, 0) X(PROPOSE, 1) X(NOMINATE, 2) X(ELECT, 3) X(STATELESS, 4) X(ENGINE, 5) X(ENGINE_PROPOSE, 6)   \
             X(FILTER, 7))                                                                                             \
  ENUM(DraftKind, X(SHARED, 1) X(FITTED, 2) X(TEMPERED, 3) X(FILTERED, 4))                                             \
  ENUM(Ties, X(SPLIT, 0) X(KEPT, 1) X(ALL_KEPT, 2))                                                                    \
  ENUM(ColumnKind, X(LOADS, 1) X(WIDE, 2) X(BY_ENTRY, 4) X(LIMIT, 8) X(NARROWS, 16))                                   \
  ENUM(StatusRow, X(COUNT, 0) X(FINISH, 1) X(ERROR, 2) X(PARENT, 3))                                                   \
  ENUM(ScoreColumn, X(LOGPROB, 0) X(RANK, 1) X(RAW_LOGPROB, 2) X(ENTROPY, 3) X(KEPT_COUNT, 4) X(NAMED_AT, 5)           \
                    X(TOP, 6))                                                                                         \
  ENUM(BeamColumn, X(CUMULATIVE, 0) X(LOGPROB, 1) X(ENDED_REASON, 2) X(ENDED_PARENT, 3) X(ENDED_TOKEN, 4)              \
                   X(ENDED_CUMULATIVE, 5) X(ENDED_LOGPROB, 6) X(ENDED_SCORE, 7))

#define TRT_SAMPLER_CONSTANTS(X)                                                                                       \
  X(int, kBfloat16, 0) X(int, kFloat16, 1) X(int, kFloat32, 2) X(int, kPadToken, -1)                                   \
  X(int, kStrip, 32)          /* tokens that share a bound and a hash; part of the noise layout */                     \
  X(int, kListCapacity, 2048) /* bounds every "best n" */                                                              \
  X(float, kColdest, 1e-4)    /* a temperature below this is greedy */                                                 \
  X(float, kHottest, 1e30)    /* a temperature whose reciprocal is still a normal number */                            \
  X(int, kMaxNodes, 128) X(int, kMaxBeams, 1024) X(int, kMaxColumns, 48) X(int, kStopsInHeader, 4)                     \
  X(int, kNumbersPerDraw, 256) X(int, kWatermarkMemory, 8192) X(int, kProposalSize, 64) X(int, kCheckedProbs, 512)     \
  X(float, kProbsTolerance, 0.015625)
// clang-format on

#define TRT_SAMPLER_DECLARE_VALUE(name, value) name = value,
#define TRT_SAMPLER_DECLARE_ENUM(name, values) \
  struct name {                                \
    enum : int { values };                     \
  };
TRT_SAMPLER_ENUMS(TRT_SAMPLER_DECLARE_ENUM, TRT_SAMPLER_DECLARE_VALUE)

#define TRT_SAMPLER_DECLARE_CONSTANT(type, name, value) constexpr type name = value;
TRT_SAMPLER_CONSTANTS(TRT_SAMPLER_DECLARE_CONSTANT)

constexpr int kBeamColumns = BeamColumn::ENDED_SCORE + 1;
constexpr int kStatusRows = StatusRow::PARENT + 1;

}  // namespace trt_sampler
