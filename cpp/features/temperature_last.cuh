// Makes the filters see the untempered row: the plan leaves the temperature out, and this brings it in.

struct TemperatureLast {
  TRT_SAMPLER_FIELDS((int, temperature_last));

  DEVICE Use settle(int) const { return temperature_last && parameters<Temperature>().temperature != 1 ? kOn : kOff; }

  template <class Set>
  DEVICE void refine(Set set) const {
    set.temper(parameters<Temperature>().temperature);
  }
};
TRT_SAMPLER_FEATURE(TemperatureLast, "temperature_last", kLateFilter);
