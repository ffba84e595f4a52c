// The two layouts in which callers take their results, as the kernel's `Outputs`.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "abi/launch.h"

namespace trt_sampler {

// See StepOutputs in trt_sampler/step/tensors.py.
struct StepTensors {
  TRT_SAMPLER_FIELDS((int*, scores) (int*, new_tokens) (int*, status) (int*, beams) (int*, accepted_tokens)
                     (int*, accepted_nodes) (int, num_top) (int, scores_width) (int*, kept_ids) (int, kept_width)
                     (int, status_stride));
};

// See EngineOutputs in trt_sampler/step/engine_tensors.py.
struct EngineTensors {
  TRT_SAMPLER_FIELDS((i64*, tokens) (int*, counts) (int*, rejected) (int*, errors) (int*, row_tokens)
                     (int*, emitted_rows) (int, emitted_width) (int, splits_logprobs) (i64*, logprob_ids)
                     (float*, logprobs) (i64*, ranks) (int, logprobs_width) (int, kept_width) (int*, kept_ids)
                     (int*, kept_counts));
};

// The numbers of a tensor from element `first` on, if it was given.
template <class T>
Array array_in(T* tensor, int row_stride = 1, i64 first = 0, short column_stride = 1) {
  constexpr short kInts = sizeof(T) / sizeof(int);
  return {tensor ? reinterpret_cast<int*>(tensor + first) : nullptr, row_stride * kInts, short(column_stride * kInts),
          tensor && kInts > 1};
}

inline Outputs outputs_in(const StepTensors& given, const Launch& launch) {
  Outputs out{};
  for (int row = 0; row < kStatusRows; ++row)
    out.by_entry[row] = array_in(given.status, 1, i64{row} * given.status_stride);
  out.by_entry[Outputs::kLastToken] = array_in(given.new_tokens);
  out.by_entry[Outputs::kTokens] = array_in(given.accepted_tokens, launch.batch.nodes);
  out.by_entry[Outputs::kNodes] = array_in(given.accepted_nodes, out.num_depths = launch.batch.nodes);
  out.by_entry[Outputs::kBeams] = array_in(given.beams, kBeamColumns);
  const auto from = [&](int column, short stride = 1) {
    return array_in(given.scores, given.scores_width, column, stride);
  };
  const int named_at = ScoreColumn::TOP + 2 * given.num_top;
  out.has_scores = given.scores != nullptr, out.least_logprob = -INFINITY;
  out.of_pick[Outputs::kLogprob] = from(ScoreColumn::LOGPROB), out.of_pick[Outputs::kRank] = from(ScoreColumn::RANK);
  out.of_pick[Outputs::kRawLogprob] = from(ScoreColumn::RAW_LOGPROB), out.entropy = from(ScoreColumn::ENTROPY);
  out.num_top = given.num_top, out.top = {from(ScoreColumn::TOP, 2), from(ScoreColumn::TOP + 1, 2)};
  out.num_named = given.scores_width - named_at, out.named.logprobs = from(named_at);
  out.named_at = from(ScoreColumn::NAMED_AT);
  out.num_kept = given.kept_ids ? given.kept_width : 0;
  out.kept_count = from(ScoreColumn::KEPT_COUNT), out.kept_ids = array_in(given.kept_ids, given.kept_width);
  return out;
}

inline Outputs outputs_in(const EngineTensors& given, const Launch& launch) {
  Outputs out{};
  out.by_entry[StatusRow::COUNT] = array_in(given.counts), out.by_entry[StatusRow::ERROR] = array_in(given.errors);
  out.by_entry[Outputs::kRejected] = array_in(given.rejected);
  out.by_entry[launch.batch.mode == Mode::ENGINE ? Outputs::kTokens : Outputs::kLastToken] =
      array_in(given.tokens, launch.batch.nodes);
  out.by_entry[Outputs::kNodes] = array_in(given.emitted_rows, out.num_depths = given.emitted_width);
  out.by_entry[Outputs::kRowTokens] = array_in(given.row_tokens, launch.batch.nodes);  // a tree has all its rows
  // Split logprobs have the first column of all rows ahead of the other columns.
  const int width = given.logprobs_width, is_split = given.splits_logprobs;
  const int others = is_split ? launch.logits.num_rows : 1;
  out.has_scores = true, out.least_logprob = is_split ? -FLT_MAX : -INFINITY;
  out.of_pick[Outputs::kId] = array_in(given.logprob_ids, is_split ? 1 : width);
  out.of_pick[Outputs::kLogprob] = array_in(given.logprobs, is_split ? 1 : width);
  out.of_pick[Outputs::kRank] = array_in(given.ranks);
  out.top = out.named = {array_in(given.logprob_ids, width - is_split, others),
                         array_in(given.logprobs, width - is_split, others)};
  out.num_top = out.num_named = std::max(width - 1, 0), out.num_kept = given.kept_width;
  out.kept_count = array_in(given.kept_counts), out.kept_ids = array_in(given.kept_ids, given.kept_width);
  return out;
}

}  // namespace trt_sampler
