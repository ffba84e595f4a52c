"""`ShardedSampler`: a step on logits that are split by vocabulary."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import lru_cache
from itertools import accumulate

import torch
from torch import Tensor

from trt_sampler.args import Args
from trt_sampler.backends.slotless import backend_for
from trt_sampler.common import checks
from trt_sampler.common.constants import MAX_SORTED
from trt_sampler.common.transfer import upload
from trt_sampler.features import Flag, candidates_needed
from trt_sampler.features.scores import NEEDS_KEPT_SET
from trt_sampler.integrations.distributed.collective import (
    Group,
    as_collective,
    broadcast_seed,
    stack_integers,
)
from trt_sampler.integrations.distributed.scores import write_shard_scores
from trt_sampler.layout import Acceptance, DraftKind, RowError, Score
from trt_sampler.request import Request
from trt_sampler.sampler import TorchSampler
from trt_sampler.sampler.batch import Batch
from trt_sampler.step import StepInputs, StepOutputs
from trt_sampler.step.checks import check_logits
from trt_sampler.step.table import Summary

_MIN_CANDIDATES = 2  # the winner of the shard's race, and its best token
_WHOLE_ROW = 0  # in place of a number of candidates


class ShardedSampler(TorchSampler):
    """A `TorchSampler` that takes this rank's columns of the logits, and gives the unsharded run's results.

    Ranks exchange a few candidates a row. Rows whose settings need all their logits are gathered, alone.
    Every rank must make the same calls in the same order, construction included, with logits of one dtype.

    args:        alike on every rank but for `device`, with the whole `vocab_size`. The first rank's seed is used.
    shard_width: how many columns this rank holds. Shards follow each other in rank order and may differ in
                 width. Columns past this width, and ids from `vocab_size` on, are padding.
    group:       a process group (by default the world), or a `Collective`.
    max_top_k:   the largest `top_k` that candidates serve, at most 2048 / ranks.

    Its `step` allocates. With `batch.host_slots` it serves every setting. Without them it gathers nothing and can be
    captured in a graph for any requests; a row that needs a gather then fails with `RowError.NEEDS_GATHER`.
    """

    _takes_shards = True

    def __init__(
        self,
        args: Args,
        shard_width: int,
        *,
        group: Group = None,
        max_top_k: int = 64,
        draft_to_target: Sequence[int] | Tensor | None = None,
    ) -> None:
        if not isinstance(args, Args):
            raise checks.wrong_type("args", args, "a TorchSampler.Args")
        checks.choice("a ShardedSampler's backend", args.backend, ("auto",))
        self._collective = as_collective(group)
        self._max_top_k = checks.integer("max_top_k", max_top_k, _MIN_CANDIDATES)
        self._widths = self._agree_on_widths(args, checks.integer("shard_width", shard_width))
        self._width = self._widths[self._collective.rank]
        self.vocab_offset = sum(self._widths[: self._collective.rank])
        super().__init__(broadcast_seed(args, self._collective), draft_to_target=draft_to_target)
        if self.core.draft_kind is DraftKind.FITTED:  # shards verify strictly
            self.core.draft_kind = DraftKind.SHARED
        backend_for(self.device, max(self._width, 1))

    def score_prompt(self, request: Request, logits: Tensor, *, start: int = 0) -> StepOutputs:
        """As `TorchSampler.score_prompt`, on this rank's columns. It gathers the rows that it is given."""
        return super().score_prompt(request, self._gather(self._own_columns(logits)), start=start)

    def _checked_logits(self, logits: Tensor, rows: int | None) -> Tensor:
        return self._own_columns(check_logits(logits, rows, 0, self.device))

    def _sample(self, inputs: StepInputs, out: StepOutputs) -> None:
        if inputs.vocab_offset not in (0, self.vocab_offset):
            raise ValueError(f"this rank's vocab_offset is {self.vocab_offset}, got {inputs.vocab_offset}")
        inputs = replace(inputs, logits=self._own_columns(inputs.logits), vocab_offset=self.vocab_offset)
        needs = self._route(inputs)
        whole = [entry for entry, need in enumerate(needs) if need == _WHOLE_ROW]
        if not needs:
            return
        if not whole or not len(inputs.logits):
            self._step_by_candidates(inputs, max(_MIN_CANDIDATES, *needs), out)
            return
        entries = upload(whole, self.device, torch.int64)
        if len(whole) == len(needs):
            self.core.sample(self._gathered(inputs, entries), out)
            return
        self._step_by_candidates(replace(inputs, slots=inputs.slots.index_fill(0, entries, -1)), max(needs), out)
        parts = {field.name: getattr(out, field.name) for field in fields(out)}
        spare = {name: torch.empty_like(part) for name, part in parts.items() if isinstance(part, Tensor)}
        self.core.sample(self._gathered(inputs, entries), StepOutputs(num_top=out.num_top, **spare))
        for name, part in spare.items():
            source, target = (
                t.T if name == "status" else t.unflatten(0, (len(needs), -1)) for t in (part, parts[name])
            )
            target.index_copy_(0, entries, source.index_select(0, entries))

    def _run_processors(self, inputs: StepInputs, batch: Batch) -> dict[int, str]:
        rows = [
            row
            for request, first in zip(batch.requests, batch.first_rows, strict=True)
            if request.logits_processors
            for row in range(first, first + request.num_rows)
        ]
        if not rows:
            return {}
        index = upload(rows, self.device, torch.int64)
        whole = replace(inputs, logits=inputs.logits.new_empty(batch.num_rows, self.vocab_size))
        whole.logits.index_copy_(0, index, self._gather(self._own_columns(inputs.logits).index_select(0, index)))
        failures = super()._run_processors(whole, batch)
        inputs.processed_logits, inputs.processed_rows = whole.processed_logits, whole.processed_rows
        return failures

    def _agree_on_widths(self, args: Args, shard_width: int) -> list[int]:
        """Each shard's width without padding. Every rank sees the same facts, so all raise or none does."""
        common = repr((replace(args, device="cpu", seed=None), self._max_top_k))
        ranks = stack_integers(self._collective, [shard_width, zlib.crc32(common.encode())], args)
        if differing := [rank for rank, (_, digest) in enumerate(ranks) if digest != ranks[0][1]]:
            raise ValueError(f"ranks {differing} have other Args or another max_top_k than rank 0")
        checks.integer("max_top_k", self._max_top_k, _MIN_CANDIDATES, MAX_SORTED // len(ranks))
        widths = [width for width, _ in ranks]
        if sum(widths) < args.vocab_size:
            raise ValueError(f"the ranks' shard_width, {widths}, add up to less than vocab_size={args.vocab_size}")
        ends = [min(end, args.vocab_size) for end in accumulate(widths)]
        return [end - start for start, end in zip([0, *ends], ends, strict=False)]

    def _own_columns(self, logits: Tensor) -> Tensor:
        logits = check_logits(logits, None, 0, self.device)
        if logits.shape[1] < self._width:
            raise ValueError(f"logits must have this rank's {self._width} columns, got shape {list(logits.shape)}")
        return logits.detach()[:, : self._width]

    def _route(self, inputs: StepInputs) -> list[int]:
        """For each entry, how many candidates it needs from a shard, or `_WHOLE_ROW`."""
        size, rule, held = len(inputs.slots), Acceptance.named(self.args.acceptance), self.core.table.held
        given = inputs.draft_distributions
        relaxed, weighed = (
            rule is Acceptance.RELAXED and inputs.num_nodes > 1,
            rule.by_probability and given is not None,
        )
        if inputs.host_slots is None:
            if relaxed or weighed:
                raise ValueError("drafts that are not verified strictly need a gather: give StepInputs.host_slots")
            return [self._max_top_k] * size
        if len(inputs.host_slots) != size:
            raise ValueError(f"host_slots must list the {size} slots, got {len(inputs.host_slots)}")
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise ValueError("a graph cannot follow routing on the host: leave out StepInputs.host_slots")
        needs = [_candidates_for(held.get(slot), self._max_top_k) for slot in inputs.host_slots]
        if relaxed or weighed:
            for entry, slot in enumerate(inputs.host_slots):
                has_distribution = isinstance(given, Tensor) or (given is not None and given[entry] is not None)
                if slot in held and (relaxed or (has_distribution and held[slot].flags & Flag.TEMPERATURE)):
                    needs[entry] = _WHOLE_ROW
        return needs

    def _step_by_candidates(self, inputs: StepInputs, count: int, out: StepOutputs) -> None:
        size, nodes = len(inputs.slots), inputs.num_nodes
        inputs = replace(inputs, draft_probs=None, draft_logits=None)
        candidates = inputs.slots.new_empty(size * nodes, 1 + count, 2)
        if self._width:
            self.core.backend.nominate(inputs, candidates)
        else:
            candidates.zero_()
        if out.scores is None:
            self.core.backend.elect(inputs, self._collective.stack(candidates), out)
            return
        flags, temperature, named_at = self.core.table.read(inputs.slots, "score_flags", "temperature", "named_ids")
        if inputs.host_slots is None:
            unserved = flags & NEEDS_KEPT_SET != 0
            candidates[:, 0, 1].view(size, nodes).masked_fill_(unserved[:, None], int(RowError.NEEDS_GATHER))
        if nodes > 1:
            missing = [name for name in ("accepted_tokens", "accepted_nodes") if getattr(out, name) is None]
            out = replace(out, **{name: inputs.slots.new_empty(size, nodes) for name in missing})  # type: ignore[arg-type]
        self.core.backend.elect(inputs, self._collective.stack(candidates), out)
        if self._wants_scores(inputs):
            tempered = (flags & int(Score.TEMPERED) != 0) & (temperature > 0)
            self._write_scores(inputs, temperature.where(tempered, 1.0), named_at // 4, out)

    def _wants_scores(self, inputs: StepInputs) -> bool:
        """Whether an entry that candidates serve may have asked for any."""
        if inputs.host_slots is None:
            return True
        summaries = filter(None, map(self.core.table.held.get, inputs.host_slots))
        return any(held.score_flags and _candidates_for(held, self._max_top_k) for held in summaries)

    def _write_scores(self, inputs: StepInputs, temperature: Tensor, named_at: Tensor, out: StepOutputs) -> None:
        size, nodes, records = len(inputs.slots), inputs.num_nodes, self.core.table.records
        tokens = out.new_tokens
        if nodes > 1:
            assert out.accepted_nodes is not None
            assert out.accepted_tokens is not None
            places = out.accepted_nodes.long() % (nodes + 1)  # -1 goes to a spare column
            tokens = tokens.new_zeros(size, nodes + 1).scatter_(1, places, out.accepted_tokens)[:, :nodes]
        places_of_named = named_at[:, None] + torch.arange(out.named_logprobs.shape[1], device=self.device)
        slots = inputs.slots.long().clamp(0, len(records) - 1)
        named = records[slots[:, None], places_of_named.clamp(max=records.shape[1] - 1)]
        ids = torch.cat([tokens.reshape(-1, 1), named.repeat_interleave(nodes, 0)], 1).long()
        shard = inputs.logits
        if not shard.numel():
            shard = shard.new_full((size * nodes, 1), -math.inf)
        elif inputs.logits_rows is not None:
            shard = shard.index_select(0, _node_rows(inputs.logits_rows, nodes).clamp(0, len(shard) - 1))
        write_shard_scores(self._collective, shard, self.vocab_offset, ids, temperature.repeat_interleave(nodes), out)

    def _gathered(self, inputs: StepInputs, entries: Tensor) -> StepInputs:
        """The step of these entries alone, on their whole rows. The other entries become padding."""
        nodes, unused = inputs.num_nodes, torch.full_like(inputs.slots, -1)
        slots = unused.index_copy(0, entries, inputs.slots.index_select(0, entries))
        first = entries * nodes if inputs.logits_rows is None else inputs.logits_rows.index_select(0, entries)
        wanted = _node_rows(first, nodes)
        rows = wanted.clamp(0, len(inputs.logits) - 1)
        missing = rows != wanted
        places = torch.arange(0, len(rows), nodes, dtype=torch.int32, device=self.device)
        return replace(
            inputs,
            # A draft whose row the caller left out must fail, and not be verified against another's.
            logits=self._gather(inputs.logits.index_select(0, rows).masked_fill_(missing[:, None], math.nan)),
            vocab_offset=0,
            slots=slots,
            logits_rows=unused.index_copy(0, entries, places.masked_fill(missing[::nodes], -1)),
            bitmask=None if inputs.bitmask is None else inputs.bitmask.index_select(0, rows),
            processed_rows=None if inputs.processed_rows is None else inputs.processed_rows.index_select(0, rows),
        )

    def _gather(self, shard: Tensor) -> Tensor:
        padded = shard.new_empty(len(shard), max(self._widths))
        padded[:, : self._width] = shard
        stacked = self._collective.stack(padded)
        return torch.cat([part[:, :width] for part, width in zip(stacked, self._widths, strict=True)], 1)


@lru_cache(maxsize=4096)
def _candidates_for(held: Summary | None, most: int) -> int:
    """How many candidates a slot needs from each shard, or `_WHOLE_ROW`."""
    if held is None:
        return _MIN_CANDIDATES
    count = candidates_needed(held.flags, held.top_k)
    return _WHOLE_ROW if count is None or count > most or held.score_flags & NEEDS_KEPT_SET else count


def _node_rows(first_rows: Tensor, nodes: int) -> Tensor:
    return (first_rows[:, None] + torch.arange(nodes, device=first_rows.device)).flatten()
