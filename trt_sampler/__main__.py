"""`python -m trt_sampler` is the `trt-sampler` command."""

from trt_sampler.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
