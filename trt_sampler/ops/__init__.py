"""The ops behind `trt_sampler.sampling_utils`, which alone imports them."""
