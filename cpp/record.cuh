// Reading a slot's record: its tokens, with the drafts that lead to this node, and its words.
#pragma once

#include "block.cuh"

namespace trt_sampler {

DEVICE bool is_slot(const Launch& launch, int slot) { return slot >= 0 && slot < launch.num_slots; }
DEVICE int* record_of(const Launch& launch, int slot) { return launch.records + slot * launch.record_words; }
DEVICE Header& header_of(const Launch& launch, int slot) { return *reinterpret_cast<Header*>(record_of(launch, slot)); }

// Whether `slots[index]` is beam `index` of the request whose `count` slots start at `slots[0]`.
DEVICE bool is_beam_of_group(const Launch& launch, const int* slots, int index, int count) {
  if (!is_slot(launch, slots[index])) return false;
  const Header& header = header_of(launch, slots[index]);
  return header.first_slot == slots[0] && header.sample == index && header.num_beams == count;
}

DEVICE int token_at(int position) {
  const int committed = row.header.length;
  return position < committed ? __ldg(row.record + row.header.tokens_at + position) : row.path[position - committed];
}

// The words follow the header, so the first few came with it.
DEVICE Word word_at(int index) {
  if (index < sizeof row.first_words / sizeof(Word)) return row.first_words[index];
  const int* words = row.record + row.header.words_at + 4 * index;
  return {__ldg(words), __ldg(words + 1), __ldg(words + 2), __ldg(words + 3)};
}

// Whether its last token would complete the word here. Bad words see the prompt; the others only the output.
DEVICE bool is_due(const Word& word) {
  const int start = row.position - word.prefix_length;
  if (start < (word.kind == WordKind::BAD ? 0 : row.header.prompt_length)) return false;
#pragma unroll 1
  for (int i = word.prefix_length - 1; i >= 0; --i)
    if (token_at(start + i) != __ldg(row.record + word.prefix_at + i)) return false;
  return true;
}

// Why this token would end the sequence, or 0, going by the endings from `first` on. End ids come before stop words.
DEVICE int finish_reason(int token, int first = 0, int stride = 1) {
#pragma unroll 1
  for (int index = first; index < row.header.num_endings; index += stride) {
    const Word word = word_at(index);
    if (word.last == token && is_due(word)) return word.kind;
  }
  return row.record && row.position + 1 >= row.header.max_length ? FinishReason::LENGTH : 0;
}

// The same, shared among a warp. The lesser reason wins, and 0 is the greatest.
DEVICE int finish_reason_by_warp(int token) {
  return __reduce_min_sync(kAllLanes, finish_reason(token, lane(), 32) - 1u) + 1;
}

// Replaces the header's top_p by its value at this position.
DEVICE void decay_top_p() {
  const Header& header = row.header;
  u32 since = header.prompt_length;
  for (int index = header.num_words - 1; index >= 0; --index) {  // reset ids come last
    const Word word = word_at(index);
    if (word.kind != WordKind::TOP_P_RESET) break;
#pragma unroll 1
    for (int position = header.prompt_length + threadIdx.x; position < row.position; position += kThreads)
      if (token_at(position) == word.last) since = max(since, position + 1);
  }
  since = block_reduce<Max>(since);
  if (threadIdx.x == 0)
    row.header.top_p = fmaxf(header.top_p * powf(header.top_p_decay, row.position - since), header.top_p_min);
  __syncthreads();
}

}  // namespace trt_sampler
