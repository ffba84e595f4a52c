// The temperature. A row without it is greedy.

struct Temperature {
  TRT_SAMPLER_FIELDS((float, temperature));

  DEVICE Use settle(int) {
    row().is_cold = !(temperature >= kColdest);
    temperature = row().is_cold ? 1 : fminf(temperature, kHottest);
    return row().is_cold ? kGreedy : kOn;
  }
};
TRT_SAMPLER_FEATURE(Temperature, "temperature", Trait::kWarps | Trait::kFast | Trait::kFromTensors);
