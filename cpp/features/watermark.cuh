// Keys the race's noise by a secret and the latest tokens. docs/watermark.md gives the layout, which is a stored
// format.

struct Watermark {
  TRT_SAMPLER_FIELDS((u64, watermark_key) (int, watermark_context));

  DEVICE void prepare() const {
    const int end = row().position, earliest = max(row().header.prompt_length, end - kWatermarkMemory);
    if (end - earliest < watermark_context || has_repeat({earliest, end, watermark_context}) || threadIdx.x) return;
    // Some draws keep the request's own noise, or answers that begin alike would go on alike.
    const float unmarked = 1.f / 16 + 3.f / (end - row().header.prompt_length);
    if (row().noise(Purpose::WATERMARK | row().header.epoch << 8).passes(unmarked)) return;
    u64 digest = 0;
#pragma unroll 1
    for (int at = end - watermark_context; at < end; ++at)
      digest = (digest + token_at(at) + 1) * 0x9E3779B97F4A7C15ull, digest ^= digest >> 32;
    row().header.seed = watermark_key, row().counter = digest, row().header.sample = digest >> 32;
    row().purpose = Purpose::WATERMARK;
  }
};
TRT_SAMPLER_FEATURE(Watermark, "watermark", Trait::kWarps | Trait::kPrepares | Trait::kInEngines);
