"""What the benchmark asks of every sampler."""

from dataclasses import dataclass

import numpy as np

from trt_sampler import Request, SamplingParams

PERIOD = 64  # entries this far apart have the same logits, history and seed, and so the same token
HISTORY = 2000
DRAFTS = 3
PROMPT = tuple(range(16))

GREEDY = {}
TEMPERATURE = {"temperature": 0.8}
TOP_P = {**TEMPERATURE, "top_p": 0.95}
TOP_K_50 = {**TOP_P, "top_k": 50}
TOP_K_1000 = {**TOP_P, "top_k": 1000}
MIN_P = {**TEMPERATURE, "min_p": 0.05}
PENALTIES = {
    **TOP_K_50,
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.1,
    "presence_penalty": 0.1,
    "logprobs": 5,
}


@dataclass(frozen=True)
class Workload:
    """`kinds` holds `SamplingParams` fields, which the entries of a batch take in turn."""

    name: str
    title: str
    kinds: tuple[dict, ...]
    acceptance: str | None = None
    width: int = 1

    @property
    def nodes(self):
        """Logits rows for each entry."""
        return 1 + DRAFTS if self.acceptance else 1

    @property
    def draws(self):
        return self.uses("temperature")

    @property
    def plain(self):
        """Whether backend="flashinfer" draws these rows itself."""
        return self.draws and not self.acceptance and all(kind.keys() <= TOP_K_50.keys() for kind in self.kinds)

    def uses(self, setting):
        return any(setting in kind for kind in self.kinds)

    def settings(self, entry, temperature=None):
        kind = self.kinds[entry % len(self.kinds)]
        return {**kind, "temperature": temperature} if temperature and "temperature" in kind else kind

    def request(self, entry, histories, temperature=None, seeded=True):
        settings = self.settings(entry, temperature)
        params = SamplingParams(**settings, seed=entry % PERIOD if seeded else None)
        if "repetition_penalty" not in settings:
            return Request(PROMPT, params)
        history = histories[entry % PERIOD].tolist()
        return Request(history[: HISTORY // 2], params, output_ids=history[HISTORY // 2 :])


def make_histories(rows):
    """[PERIOD, HISTORY] ids with Zipf's frequencies. Each ends in its row's best tokens."""
    vocab, rng = rows.shape[1], np.random.default_rng(0)
    ranks = (vocab ** rng.random((PERIOD, HISTORY))).astype(np.int64)
    histories = rng.permutation(vocab)[ranks - 1]
    histories[:, -3:] = rows.topk(3).indices.cpu().numpy()
    return histories


_MIXED = (TOP_K_50, GREEDY, TOP_P, PENALTIES, TEMPERATURE, MIN_P, TOP_K_1000, TOP_K_50)
WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("top-k-50", "top-k 50, top-p", (TOP_K_50,)),
        Workload("greedy", "greedy", (GREEDY,)),
        Workload("temperature", "temperature", (TEMPERATURE,)),
        Workload("top-k-1000", "top-k 1000, top-p", (TOP_K_1000,)),
        Workload("top-p", "top-p", (TOP_P,)),
        Workload("min-p", "min-p", (MIN_P,)),
        Workload("penalties", "penalties, top-k 50, top-p, 5 logprobs", (PENALTIES,)),
        Workload("verify", "verify 3 drafts, rejection", (TOP_K_50,), "rejection"),
        *(
            Workload(f"beams-{n}", f"beams, width {n}", ({"use_beam_search": True, "n": n},), width=n)
            for n in (4, 64, 512)
        ),
        Workload("mixed", "mixed batch", _MIXED),
        Workload("verify-strict", "verify 3 drafts, strict", (TOP_K_50,), "strict"),
        Workload("verify-block", "verify 3 drafts, block", (TOP_K_50,), "block"),
    )
}
