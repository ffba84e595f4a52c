"""A table that holds some of this sampler's steps to others of its own, with the targets that go with it."""

import json
from dataclasses import asdict, dataclass, field

from tests.benchmarks.targets import Target


@dataclass
class Comparison:
    title: str
    header: list
    targets: list
    rows: list = field(default_factory=list)
    errors: dict = field(default_factory=dict)

    def add(self, row):
        """Prints at once, so that a run that is cut short has still shown it."""
        if not self.rows:
            print(f"{self.title}\n{' | '.join(self.header)}")
        self.rows.append(row)
        print(" | ".join(row), flush=True)


def save(path, comparisons):
    path.write_text(json.dumps([asdict(comparison) for comparison in comparisons], indent=1))


def load(path):
    saved = json.loads(path.read_text()) if path.exists() else []
    return [Comparison(**{**each, "targets": [Target(**target) for target in each["targets"]]}) for each in saved]
