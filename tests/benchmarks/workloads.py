"""What the benchmark asks of every sampler."""

from dataclasses import dataclass
from functools import cache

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
# With `prompt_ignore_length=0` all three count the prompt, which is far quicker to hand over than `output_ids`.
PENALISED = {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "presence_penalty": 0.1, "prompt_ignore_length": 0}
LOGPROBS = {**TOP_K_50, "logprobs": 5}
PENALTIES = {**LOGPROBS, **PENALISED}
PROCESSED = {**TOP_P, "logprobs": 0, "logprobs_mode": "processed"}
RL = {**PROCESSED, "return_entropy": True, "return_kept_ids": True}
SEARCHES = ("no_repeat_ngram_size", "dry_multiplier")
WITH_HISTORY = ("repetition_penalty", *SEARCHES)


@dataclass(frozen=True)
class Workload:
    """kinds:   `SamplingParams` fields, which the entries of a batch take in turn.
    allowed: how many tokens a grammar allows in each row, or 0 for no grammar.
    """

    name: str
    title: str
    kinds: tuple[dict, ...]
    acceptance: str | None = None
    width: int = 1
    allowed: int = 0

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
        only_filters = all(kind.keys() <= TOP_K_50.keys() for kind in self.kinds)
        return self.draws and only_filters and not (self.acceptance or self.allowed)

    @property
    def penalised(self):
        return self.uses("repetition_penalty")

    @property
    def has_history(self):
        return any(map(self.uses, WITH_HISTORY))

    @property
    def has_peers(self):
        """The other workloads are held to one read of the logits, or to another step of this sampler."""
        return not (self.allowed or any(map(self.uses, ("logprobs_mode", *SEARCHES))))

    def uses(self, setting):
        return any(setting in kind for kind in self.kinds)

    def settings(self, entry, temperature=None):
        kind = self.kinds[entry % len(self.kinds)]
        return {**kind, "temperature": temperature} if temperature and "temperature" in kind else kind

    def request(self, entry, histories, temperature=None, seeded=True):
        settings = self.settings(entry, temperature)
        params = _params(*settings.items(), ("seed", entry % PERIOD if seeded else None))
        return Request(histories[entry % PERIOD] if settings.keys() & WITH_HISTORY else PROMPT, params)


@cache
def _params(*fields):
    return SamplingParams(**dict(fields))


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
        Workload("penalties-top-k", "penalties, top-k 50, top-p", ({**TOP_K_50, **PENALISED},)),
        Workload("penalties-top-p", "penalties, top-p", ({**TOP_P, **PENALISED},)),
        Workload("penalties-temperature", "penalties, temperature", ({**TEMPERATURE, **PENALISED},)),
        Workload("ngram", "3-gram ban, top-k 50, top-p", ({**TOP_K_50, "no_repeat_ngram_size": 3},)),
        Workload("dry", "DRY, top-k 50, top-p", ({**TOP_K_50, "dry_multiplier": 0.8},)),
        Workload("grammar", "grammar of 42 tokens, top-k 50, top-p", (TOP_K_50,), allowed=42),
        Workload("logprobs", "top-k 50, top-p, 5 logprobs", (LOGPROBS,)),
        Workload("processed", "top-p, processed logprob", (PROCESSED,)),
        Workload("rl", "top-p, processed logprob, entropy, kept ids", (RL,)),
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
