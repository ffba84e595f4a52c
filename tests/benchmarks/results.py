"""A run's figures, as they are kept in results.json."""

import json
from dataclasses import asdict, dataclass, field

import torch

from tests.benchmarks.grid import Cell


@dataclass
class Result:
    """Microseconds a call. What failed has an entry in `errors` instead."""

    ours: float | None = None
    flashinfer_backend: float | None = None
    floor: float | None = None
    peers: dict[str, float] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)

    @property
    def fastest_peer(self):
        return min(self.peers, key=self.peers.get, default=None)

    @property
    def peer(self):
        return self.peers.get(self.fastest_peer)

    @property
    def speedup(self):
        return ratio(self.peer, self.ours)

    @property
    def over_floor(self):
        return ratio(self.ours, self.floor)


def ratio(numerator, denominator):
    return None if numerator is None or denominator is None else numerator / denominator


def hardware(device):
    name = torch.cuda.get_device_name() if device == "cuda" else "CPU (a dry run: the figures mean nothing)"
    return f"{name}, torch {torch.__version__}"


def save(path, setup, results):
    cells = ",\n".join(json.dumps({"cell": asdict(cell), **asdict(result)}) for cell, result in results.items())
    partial = path.with_suffix(".partial")
    partial.write_text(f'{{"setup": {json.dumps(setup)},\n"cells": [\n{cells}\n]}}\n')
    partial.replace(path)


def load(path):
    """Returns the run's setup, and its results by cell."""
    saved = json.loads(path.read_text())
    return saved["setup"], {Cell(**entry.pop("cell")): Result(**entry) for entry in saved["cells"]}
