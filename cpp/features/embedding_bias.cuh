// A bias for every token.

// A bias of +inf forces its token. It counts as a number that no logit comes near, and that sums can still hold.
DEVICE float finite_bias(float bias) { return bias == INFINITY ? 0x1p100f : bias; }

struct EmbeddingBias {
  TRT_SAMPLER_FIELDS((const float*, embedding_bias));

  DEVICE float add_to(float value, u32 id) const { return value + finite_bias(__ldg(embedding_bias + id)); }

  DEVICE Floats add_to(Floats values, u32 first) const {
    const Floats bias = Floats::load(embedding_bias, first, row().span);
    FOR_UNROLLED (i, kVector) values.set(i, values[i] + finite_bias(bias[i]));
    return values;
  }
};
TRT_SAMPLER_FEATURE(EmbeddingBias, "embedding_bias", Trait::kChangesValues);
