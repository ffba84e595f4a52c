"""Chi-square tests on a billion draws through `sampler.step`. Exits with 1 if one fails.

Each draw has a seed, position and sample of its own. The row has tokens of probability 1e-7, in strips with
likely tokens and in strips without. Neighbours along each of the three must be independent. Each filter,
and the watermark with a key for each sequence, then gets a tenth as many draws. So does an engine whose drafts the
sampler draws: its whole outputs are held to their enumerated probabilities. Writes exactness.json.
"""

import json
import sys
import time

import torch

from tests.benchmarks.options import make_parser, parse
from tests.benchmarks.results import hardware
from tests.speculative.drafting_engine import CASES, DraftingEngine, count_outputs
from tests.statistics import SIGNIFICANCE, p_value
from tests.support import add, make_sampler
from trt_sampler import StepInputs, StepOutputs
from trt_sampler.common.constants import STRIP
from trt_sampler.features import Header
from trt_sampler.features.feature import fp32

STRIPS = 16
TEMPERATURE = 0.8
DRAFTS = 3
AXES = ("positions", "seeds", "samples")
CLASSES = 12  # for pairs of draws: each of the likeliest tokens, and all others as one
VARIANTS = {
    "plain": {},
    "top-n-sigma": {"top_n_sigma": 2.0},
    "typical": {"typical_p": 0.6},
    "epsilon": {"epsilon_cutoff": 3e-5},
    "eta": {"eta_cutoff": 0.3},
    "xtc": {"xtc_probability": 0.5, "xtc_threshold": 0.05},
    "watermark": {"watermark_key": 0, "watermark_context": 2},  # so short that many contexts come again
}


class Row:
    """The first half of the strips holds likely, middling and rare tokens; the second half rare ones alone.

    Token 0 is banned, since a row that draws nothing leaves a 0.
    """

    def __init__(self, rare, variant="plain"):
        self.settings = VARIANTS[variant]
        probs = torch.zeros(STRIPS, STRIP, dtype=torch.float64)
        half = STRIPS // 2
        probs[:, 5::8] = rare
        ladder = torch.logspace(0, 1, half * 4, base=1e-3 / rare, dtype=torch.float64)
        probs[:half, 2::8] = rare * ladder.view(4, half).T
        likely = 1 / torch.arange(2, 2 + 2 * half, dtype=torch.float64)
        probs[:half, 15::16] = (likely / likely.sum() * (1 - probs.sum())).view(2, half).T
        self.logits = (probs.log() * TEMPERATURE).float().view(1, -1)
        self.probs = _filtered((self.logits[0].double() / fp32(TEMPERATURE)).softmax(0), self.settings)
        ids = torch.arange(STRIPS * STRIP).view(STRIPS, STRIP)
        self.rare = {"beside likely tokens": ids[:half, 5::8].flatten(), "alone": ids[half:, 5::8].flatten()}
        self.classes = self.probs.argsort(descending=True).argsort().clamp(max=CLASSES - 1)


def _filtered(probs, settings):
    """The distribution of a draw under at most one filter, from its definition and without the reference."""
    logprobs, entropy = probs.log(), torch.special.entr(probs).sum()
    kept = probs > 0
    if count := settings.get("top_n_sigma"):
        kept = logprobs >= logprobs.max() - count * logprobs[kept].std(correction=0)
    elif mass := settings.get("typical_p"):
        distances = (logprobs + entropy).abs()
        kept = (probs * (distances < distances[:, None])).sum(1) < mass
    elif cutoff := settings.get("epsilon_cutoff"):
        kept = probs >= cutoff
    elif eta := settings.get("eta_cutoff"):
        kept = probs >= min(eta, eta**0.5 * (-entropy).exp())
    elif "xtc_probability" in settings:
        kept = probs <= probs[probs >= settings["xtc_threshold"]].min()
    share = settings.get("xtc_probability", 1)
    return share * probs * kept / probs[kept].sum() + (1 - share) * probs


class Tally:
    """Counts on the device: of tokens, and of neighbouring pairs along each axis.

    Pairs that share a draw would not be independent, so those from even and from odd places count apart.
    """

    def __init__(self, row, device):
        self._row, self._classes = row, row.classes.int().to(device)
        self.tokens = torch.zeros(len(row.probs), dtype=torch.int64, device=device)
        self._pairs = self.tokens.new_zeros(len(AXES), 2, CLASSES**2)

    def add(self, tokens):
        """`tokens` has a dimension for each of AXES, of size 3 or more."""
        self.tokens += tokens.flatten().bincount(minlength=len(self.tokens))
        classes = self._classes[tokens]
        for axis, by_parity in enumerate(self._pairs):
            along = classes.movedim(axis, 0)
            pairs = along[:-1] * CLASSES + along[1:]
            for parity, counts in enumerate(by_parity):
                counts += pairs[parity::2].flatten().bincount(minlength=CLASSES**2)

    def p_values(self):
        probs, counts = self._row.probs, self.tokens.cpu().double()
        found = {"all tokens": p_value(counts, probs)}
        for name, ids in self._row.rare.items():
            each = [torch.cat([t[ids], (t.sum() - t[ids].sum())[None]]) for t in (counts, probs)]
            found[f"rare tokens {name}, each"] = p_value(*each)
            found[f"rare tokens {name}, together"] = p_value(*([t[:-1].sum(), t[-1]] for t in each))
        shares = probs.new_zeros(CLASSES).index_add_(0, self._row.classes, probs)
        for axis, by_parity in zip(AXES, self._pairs.cpu(), strict=True):
            for parity, pairs in zip(("even", "odd"), by_parity, strict=True):
                found[f"neighbouring {axis}, from {parity}"] = p_value(pairs, shares.outer(shares))
        return found


def rounds(row, device, positions, seeds, samples):
    """Yields tokens of shape [positions, seeds, samples] without end, each time for the next seeds."""
    size = seeds * samples
    no_lists = dict.fromkeys(("max_logit_bias", "max_stop_words", "max_bad_words", "max_word_tokens"), 0)
    no_scores = dict.fromkeys(("max_logprobs", "max_logprob_token_ids", "max_kept_ids"), 0)
    sampler = make_sampler(
        len(row.probs), device, max_num_sequences=size, max_seq_len=1 + positions, **no_lists, **no_scores
    )
    requests = [add(sampler, temperature=TEMPERATURE, seed=seed, n=samples, **row.settings) for seed in range(seeds)]
    slots = torch.tensor([request.slots for request in requests], dtype=torch.int32, device=device).flatten()
    batch = StepInputs(logits=row.logits.to(device), slots=slots, logits_rows=torch.zeros_like(slots))
    tokens, records = slots.new_zeros(positions, size), sampler.core.table.records
    outputs, start = [StepOutputs(new_tokens=at_position) for at_position in tokens], records.clone()
    keys = start[:, Header.watermark_key.offset // 4]  # the low half. One key gives a context the same token each time
    keys[slots.long()] = torch.arange(size, dtype=torch.int32, device=device)
    while True:
        records.copy_(start)
        for out in outputs:
            sampler.step(batch, out)
        yield tokens.view(positions, seeds, samples)
        start[:, Header.seed.offset // 4] += seeds  # the seed's low half
        keys += size


def examine(row, device, shape, wanted, deadline):
    """Makes at least one round."""
    start, tally, draws = time.monotonic(), Tally(row, device), 0
    for tokens in rounds(row, device, *shape):
        tally.add(tokens)
        draws += tokens.numel()
        if draws >= wanted or time.monotonic() > deadline:
            break
    found, counts = tally.p_values(), tally.tokens.cpu()
    record = {"draws": draws, "seconds": round(time.monotonic() - start, 1)}
    for name, ids in row.rare.items():
        record[f"rare tokens {name}"] = f"{counts[ids].sum()} drawn, {row.probs[ids].sum() * draws:.0f} expected"
    return record, found


def examine_drafts(device, size, wanted, deadline):
    """The cases share the draws, each of which is a token of an output. Each case makes at least one round."""
    start, record, found = time.monotonic(), {"draws": 0, "whole outputs": 0}, {}
    for name, (case, length) in CASES.items():
        engine = DraftingEngine(case, size, DRAFTS, device)
        counts = count_outputs(engine, length, 1)
        while counts.sum() * length * len(CASES) < wanted and time.monotonic() < deadline:
            counts += count_outputs(engine, length, 1)
        found[name] = p_value(counts, case.exact(length))
        record["draws"] += int(counts.sum()) * length
        record["whole outputs"] += int(counts.sum())
    return record | {"seconds": round(time.monotonic() - start, 1)}, found


def main(argv):
    parser = make_parser(__doc__)
    parser.add_argument("--variants", nargs="+", choices=[*VARIANTS, "drafts"], default=[*VARIANTS, "drafts"])
    parser.add_argument("--draws", type=float, default=1e9, help="for the plain variant")
    parser.add_argument("--rare", type=float, default=1e-7, help="the rare tokens' probability")
    parser.add_argument("--shape", nargs=3, type=int, default=[128, 1024, 32], metavar=AXES, help="of a round")
    options = parse(parser, argv)
    deadline, saved, failed = time.monotonic() + options.budget, {"hardware": hardware(options.device)}, False
    print(saved["hardware"])
    for variant in options.variants:
        wanted = options.draws if variant == "plain" else options.draws / 10
        if variant == "drafts":
            record, found = examine_drafts(options.device, options.shape[1] * options.shape[2], wanted, deadline)
        else:
            record, found = examine(Row(options.rare, variant), options.device, options.shape, wanted, deadline)
        saved[variant] = {**record, "p": found}
        (options.out / "exactness.json").write_text(json.dumps(saved, indent=1))
        print(f"{variant}: " + "; ".join(f"{name}: {value}" for name, value in record.items()))
        for name, chance in found.items():
            failed |= chance <= SIGNIFICANCE
            if variant in ("plain", "drafts") or chance == min(found.values()) or chance <= SIGNIFICANCE:
                print(f"  {'passed' if chance > SIGNIFICANCE else 'FAILED'}: {name}, p = {chance:.3g}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
