"""The options that the benchmark commands share."""

import argparse
from pathlib import Path

import torch


def make_parser(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu is a dry run: keep it small")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="the folder for the results")
    parser.add_argument("--budget", type=float, default=float("inf"), help="stop after this many seconds")
    return parser


def parse(parser, argv):
    options = parser.parse_args(argv)
    if options.device == "cuda" and not torch.cuda.is_available() and not getattr(options, "report", None):
        parser.error("torch finds no GPU; --device cpu makes a dry run")
    options.out.mkdir(parents=True, exist_ok=True)
    return options
