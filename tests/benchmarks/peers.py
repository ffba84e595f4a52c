"""Other samplers, each by every route that could be its best, from the same logits to token ids.

Settings are per-row tensors, as in a serving batch. Cake's seed is frozen into a graph, which no engine
could accept; it is timed all the same.
"""

import importlib
from functools import cache, partial
from types import SimpleNamespace

import torch

from tests.benchmarks.timing import describe
from tests.benchmarks.workloads import DRAFTS, PERIOD

_SAMPLE = "vllm.v1.worker.gpu.sample"
_LIBRARIES = {
    "flashinfer": ["flashinfer.sampling"],
    "cake": ["flashinfer.cake_sampling"],
    "vllm": [
        "vllm.v1.sample.ops.topk_topp_triton",
        "vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils",
        *(f"{_SAMPLE}.{name}" for name in ("greedy_argmax", "gumbel", "logprob", "min_p", "penalties")),
    ],
    "tokenspeed": [
        f"tokenspeed_kernel.ops.sampling.triton.{name}" for name in ("gumbel", "min_p", "topk_topp", "topp")
    ],
}
_TOKENSPEED_BLOCK, _TOKENSPEED_TRIES, _TOKENSPEED_MOST_K = 1024, 3, 128
_IMPORT_ERRORS = {}


@cache
def library(name):
    """All names of a peer's modules, or None where it is not installed."""
    try:
        modules = [importlib.import_module(module) for module in _LIBRARIES[name]]
    except Exception as error:
        _IMPORT_ERRORS[name] = describe(error)
        return None
    return SimpleNamespace(**{key: value for module in modules for key, value in vars(module).items()})


def absent_peers():
    """Why each peer that was asked for could not be imported."""
    return dict(_IMPORT_ERRORS)


def family(route):
    """The peer that draws a route's tokens. With penalties or logprobs, vLLM's kernels do the rest."""
    return route.removeprefix("vllm with ").split()[0].rstrip(",")


def routes(workload, inputs, histories=None, temperature=None):
    """Calls by name. Torch is the only peer on the CPU."""
    if not workload.has_peers:
        return {}
    if workload.width > 1:
        return _beam_routes(inputs.logits, workload.width)
    batch = Batch(workload, inputs.logits, histories, temperature)
    if workload.acceptance in ("rejection", "block"):
        found = _verifying_routes(batch, inputs, workload.acceptance == "block")
    elif workload.acceptance:
        found = {name: _strictly(draw, inputs.draft_ids) for name, draw in _drawing_routes(batch).items()}
    else:
        found = _drawing_routes(batch)
    return {
        name: call
        for name, call in found.items()
        if all(inputs.logits.is_cuda and library(peer) for peer in _LIBRARIES if peer in name)
    }


class Batch:
    """A batch's settings as tensors, with the stages that routes are made of."""

    def __init__(self, workload, logits, histories, temperature):
        self.workload, self.x = workload, logits
        (size, vocab), device = logits.shape, logits.device
        kinds = [workload.settings(entry, temperature) for entry in range(len(workload.kinds))]
        self.rows = torch.arange(size, device=device, dtype=torch.int32)
        self.wide_rows = self.rows.long()
        self.zeros = torch.zeros_like(self.rows)

        def per_row(name, off, dtype=torch.float32):
            values = torch.tensor([kind.get(name, off) for kind in kinds], dtype=dtype, device=device)
            return values[self.wide_rows % len(kinds)]

        self.t, self.p, self.min_p = per_row("temperature", 0), per_row("top_p", 1), per_row("min_p", 0)
        self.k = per_row("top_k", vocab, torch.int32).clamp(max=vocab)
        self.k_max = min(vocab, max(kind.get("top_k", vocab) for kind in kinds))
        self.k_or_greedy, self.t_or_one = self.k.where(self.t > 0, 1), self.t.where(self.t > 0, 1)
        self.rng = {"seed": self.wide_rows.new_ones(1), "offset": self.wide_rows.new_zeros(1)}
        self.penalised = workload.penalised
        if self.penalised:
            self.penalties = (
                per_row("repetition_penalty", 1),
                per_row("frequency_penalty", 0),
                per_row("presence_penalty", 0),
            )
            history = torch.from_numpy(histories[:size]).to(device)
            counts = history.new_zeros(len(history), vocab).scatter_add_(1, history.long(), torch.ones_like(history))
            self.counts = counts[self.wide_rows % PERIOD]
            self.prompt_mask = self.rows.new_zeros(size, (vocab + 31) // 32)

    def adjusted(self):
        """An fp32 copy, since vLLM's kernels work in place, with any penalties."""
        logits = self.x.to(torch.float32, copy=True)
        if self.penalised:
            library("vllm").apply_penalties(
                logits, self.rows, self.rows, self.zeros, *self.penalties, self.prompt_mask, self.counts
            )
        return logits

    def scaled(self):
        vllm = library("vllm")
        if vllm is None:
            return self.adjusted().div_(self.t_or_one[:, None])
        logits = self.adjusted()
        vllm.apply_temperature(logits, self.rows, self.t)
        if self.workload.uses("min_p"):
            vllm.apply_min_p(logits, self.rows, self.min_p)
        return logits

    def untempered(self):
        return self.adjusted() if self.penalised else self.x

    def probs(self):
        return library("flashinfer").softmax(self.untempered(), self.t)

    def masked(self):
        uses, logits = self.workload.uses, self.scaled()
        if not uses("top_p"):
            return logits
        return library("vllm").apply_top_k_top_p_triton(
            logits,
            self.k if uses("top_k") else None,
            self.p,
            has_topp_only_rows=self.k_max == logits.shape[1],
        )

    def gumbel(self, logits, apply_temperature=False):
        return library("vllm").gumbel_sample(
            logits, self.rows, self.t, self.wide_rows, self.wide_rows, apply_temperature, False
        )

    def cake(self, probs):
        return library("cake").top_k_top_p_sampling_from_probs(
            probs, self.k, self.p, top_k_max=self.k_max, philox_seed=1, philox_offset=0
        )

    def in_torch(self):
        uses, logits, ids = self.workload.uses, self.x.float(), None
        if self.penalised:
            repetition, frequency, presence = (penalty[:, None] for penalty in self.penalties)
            seen = self.counts > 0
            repeated = torch.where(logits > 0, logits / repetition, logits * repetition)
            logits = torch.where(seen, repeated - frequency * self.counts - presence, logits)
        if uses("top_p"):
            whole = self.k_max == logits.shape[1]
            logits, ids = logits.sort(descending=True) if whole else logits.topk(self.k_max)
        if len(self.workload.kinds) > 1:
            ranks = torch.arange(logits.shape[1], device=logits.device)
            logits = logits.masked_fill(ranks >= self.k_or_greedy[:, None], -torch.inf)
        probs = (logits / self.t_or_one[:, None]).softmax(-1)
        if uses("min_p"):
            probs *= probs >= self.min_p[:, None] * probs.amax(-1, keepdim=True)
        if uses("top_p"):
            probs *= probs.cumsum(-1) - probs < self.p[:, None]
        picks = probs.div_(torch.empty_like(probs).exponential_()).argmax(-1, keepdim=True)
        tokens = picks if ids is None else ids.gather(1, picks)
        if not uses("logprobs"):
            return tokens[:, 0]
        logprobs = self.x.log_softmax(-1, dtype=torch.float32)
        return tokens[:, 0], logprobs.gather(1, tokens), logprobs.topk(5)


def _drawing_routes(b):
    uses, fi, vllm = (
        b.workload.uses,
        *(library(name) if b.x.is_cuda else None for name in ("flashinfer", "vllm")),
    )
    if not b.workload.draws:
        return {"torch": lambda: b.x.argmax(-1), "vllm": lambda: vllm.greedy_argmax(b.x)}
    found = {"vllm": lambda: b.gumbel(b.masked())}
    if uses("top_k"):
        found["flashinfer"] = lambda: fi.top_k_top_p_sampling_from_logits(b.scaled(), b.k_or_greedy, b.p, **b.rng)
        if b.k_max < b.x.shape[1]:
            found["flashinfer top_k_max"] = lambda: fi.top_k_top_p_sampling_from_logits(
                b.scaled(), b.k, b.p, top_k_max=b.k_max, **b.rng
            )
            found["cake"] = lambda: b.cake(b.probs())
            found["cake, torch softmax"] = lambda: b.cake(b.scaled().softmax(-1))
    elif uses("top_p"):
        found["flashinfer"] = lambda: fi.top_p_sampling_from_probs(b.probs(), b.p, **b.rng)
    elif uses("min_p"):
        found["flashinfer"] = lambda: fi.min_p_sampling_from_probs(b.probs(), b.min_p, **b.rng)
    else:
        found["flashinfer"] = lambda: fi.sampling_from_probs(b.probs(), **b.rng)
        found["flashinfer from logits"] = lambda: fi.sampling_from_logits(b.scaled(), **b.rng)
        found["vllm"] = lambda: b.gumbel(b.untempered(), apply_temperature=True)
    if len(b.workload.kinds) == 1 and b.x.is_cuda and library("tokenspeed"):
        found |= _tokenspeed_routes(b, library("tokenspeed"))

    def scored(draw):
        tokens = draw()
        return tokens, vllm.compute_topk_scores(b.x, 5, tokens.long())

    if uses("logprobs"):
        found = {name: partial(scored, draw) for name, draw in found.items()}
    if uses("logprobs") or b.penalised:  # only vLLM has kernels for these
        found = {name if name == "vllm" else f"vllm with {name}": draw for name, draw in found.items()}
    return {"torch": b.in_torch, **found}


def _tokenspeed_routes(b, ts):
    """Its kernels start from the logits, and take their scratch and output from the caller."""
    size, vocab = b.x.shape
    blocks, tries, uses = -(-vocab // _TOKENSPEED_BLOCK), _TOKENSPEED_TRIES, b.workload.uses

    def floats(*shape):
        return b.x.new_empty(size, *shape, dtype=torch.float32)

    def ints(*shape):
        return b.x.new_empty(size, *shape, dtype=torch.int32)

    def route(function, cutoffs, *scratch, **options):
        rest = *cutoffs, b.wide_rows, b.wide_rows, *scratch, ints()
        return lambda: function(b.untempered(), b.rows, b.t, *rest, **options)

    if uses("top_k") and b.k_max > _TOKENSPEED_MOST_K:
        table = torch.tensor(ts._QRITA_PERCENTILE_TO_STD_TABLE, dtype=torch.float32, device=b.x.device)
        return {"tokenspeed": route(ts.gumbel_sample_top_k_top_p_qrita_from_pools, [b.k, b.p], floats(vocab), table)}
    if uses("top_k"):
        pad = 1 << (b.k_max - 1).bit_length()
        scratch = ints(blocks * pad), floats(blocks * pad)
        return {"tokenspeed": route(ts.gumbel_sample_top_k_top_p_from_pools, [b.k, b.p], *scratch, top_k_pad=pad)}
    if uses("top_p"):
        by_block = floats(blocks), floats(blocks), ints(blocks)
        by_try = floats(blocks, tries), floats(blocks, tries), ints(blocks, tries)
        by_row = floats(), floats(), ints(), floats(tries), ints(tries), ints()
        return {"tokenspeed": route(ts.gumbel_sample_top_p_parallel_from_pools, [b.p], *by_block, *by_try, *by_row)}
    local = ints(blocks), floats(blocks)
    if uses("min_p"):
        return {
            "tokenspeed": route(ts.gumbel_sample_min_p_from_pools_parallel, [b.min_p], *local, floats()),
            "tokenspeed, one kernel": route(ts.gumbel_sample_min_p_from_pools, [b.min_p]),
        }
    return {
        "tokenspeed": route(ts.gumbel_sample_from_pools, [], *local),
        "tokenspeed, one kernel": route(ts.gumbel_sample_from_pools_compact, []),
    }


def _strictly(draw, draft_ids):
    def verify():
        tokens = draw().view(-1, 1 + DRAFTS)
        return tokens, (tokens[:, :DRAFTS] == draft_ids).cumprod(1).sum(1)

    return verify


def _verifying_routes(b, inputs, block):
    """The drafter's distribution is ready beforehand, in the form that each peer takes."""
    size, nodes = len(inputs.draft_ids), 1 + DRAFTS
    starts = torch.arange(size + 1, device=b.x.device, dtype=torch.int32) * nodes
    fed = torch.nn.functional.pad(inputs.draft_ids, (1, 0)).flatten()
    drafter = SimpleNamespace(values=inputs.draft_logits, row_mapping=None)
    entry_of_row, node_of_row = b.rows // nodes, b.rows % nodes

    def flashinfer():
        fi = library("flashinfer")
        kept = fi.top_p_renorm_probs(fi.top_k_renorm_probs(b.probs(), b.k), b.p).view(size, nodes, -1)
        return fi.chain_speculative_sampling(inputs.draft_probs, inputs.draft_ids, kept, **b.rng)

    def vllm():
        return library("vllm").rejection_sample(
            b.masked(), drafter, fed, starts, b.wide_rows, b.rows[:size], entry_of_row, node_of_row, b.t,
            b.wide_rows, DRAFTS, use_block_verification=block, skip_masked_vocab_blocks=True,
        )  # fmt: skip

    return {"vllm": vllm} if block else {"flashinfer": flashinfer, "vllm": vllm}


def _beam_routes(logits, width):
    cumulative = -(torch.arange(len(logits), device=logits.device) % width)[:, None] / width
    requests = len(logits) // width

    def whole():
        return (logits.log_softmax(-1, dtype=torch.float32) + cumulative).view(requests, -1).topk(width)

    def by_row():
        best, ids = logits.log_softmax(-1, dtype=torch.float32).topk(width, sorted=False)
        scores, picks = (best + cumulative).view(requests, -1).topk(width)
        return scores, picks, ids.view(requests, -1).gather(1, picks)

    return {"torch": whole, "torch, topk by row": by_row}
