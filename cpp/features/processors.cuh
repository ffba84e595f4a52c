// Marks a request that has logits processors. The caller runs them, and a row without their result fails.

struct Processors {};
TRT_SAMPLER_FEATURE(Processors, "processors", 0);
