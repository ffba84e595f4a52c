"""Runs a job on the CPU, one entry after another."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from trt_sampler.args import Args
from trt_sampler.backends.reference import beams, shards, stateless, verify
from trt_sampler.backends.reference.adjust import BadRow
from trt_sampler.backends.reference.draw import Filters, keep, race
from trt_sampler.backends.reference.node import Node
from trt_sampler.backends.reference.scores import write_node_scores
from trt_sampler.backends.reference.slot import Slot
from trt_sampler.common.constants import BEAM_SEARCH_PAD_TOKEN
from trt_sampler.layout import Acceptance, BeamColumn, FinishReason, Flag, Mode, Purpose, RowError, StatusRow
from trt_sampler.step import Job, StepInputs, StepOutputs


class ReferenceMailbox:
    def post(self, buffer: Tensor) -> None:
        self._results = buffer.numpy().copy()

    def collect(self) -> np.ndarray:
        return self._results


class ReferenceKernels:
    def __init__(self, args: Args, records: Tensor, beam_parents: Tensor) -> None:
        self._args, self._vocab_size = args, args.vocab_size
        self._records, self._beam_parents = records.numpy(), beam_parents

    @torch.inference_mode()  # lets it write outputs made in either mode
    def run(self, job: Job) -> None:
        slots = job.batch.slots.tolist()
        if job.mode is Mode.NOMINATE:
            self._nominate(job, slots)
            return
        job = replace(job, out=_cleared(job.out))
        is_group = cache(self._is_beam_group)  # each of a request's beams asks
        for entry, index in enumerate(slots):
            if job.settings is not None:
                raw = job.batch.logits[entry, : self._vocab_size].float()
                stateless.draw_row(raw, entry, job.settings, self._given(job, entry), job.out)
            elif (slot := self._running(index)) is None:
                continue
            elif job.mode not in (Mode.SAMPLE, Mode.ELECT):
                self._propose(job, entry, slot)
            elif slot.header.flags & Flag.BEAM and job.mode is Mode.SAMPLE:
                self._beam_entry(job, entry, slots, slot, is_group)
            else:
                self._sample(job, entry, slot)

    @torch.inference_mode()
    def trace_beams(self, slots: Tensor, out: Tensor) -> None:
        out.fill_(BEAM_SEARCH_PAD_TOKEN)
        indices = slots.tolist()
        if self._is_beam_group(indices):
            beams.trace_beams([Slot(self._records[index]) for index in indices], self._beam_parents[indices], out)

    def make_mailbox(self, words: int) -> ReferenceMailbox:
        return ReferenceMailbox()

    def _running(self, index: int) -> Slot | None:
        slot = Slot(self._records[index]) if 0 <= index < len(self._records) else None
        return slot if slot and not slot.header.finish else None

    def _given(self, job: Job, place: int) -> int | None:
        token = -1 if job.tokens is None else int(job.tokens[place])
        return token if 0 <= token < self._vocab_size else None

    def _node(self, batch: StepInputs, entry: int, slot: Slot, index: int, path: list[int], nodes: int) -> Node:
        first = entry * nodes if batch.logits_rows is None else int(batch.logits_rows[entry])
        return Node(batch, self._vocab_size, slot, path, first + index if first >= 0 else -1, entry * nodes + index)

    def _tree(self, batch: StepInputs, entry: int, slot: Slot) -> verify.Tree:
        """Leaves out drafts that are no token, that follow such a one, or that leave no room for another token."""
        drafts = [] if batch.draft_ids is None else batch.draft_ids[entry].tolist()
        parents = range(-1, len(drafts) - 1) if batch.draft_parents is None else batch.draft_parents[entry].tolist()
        paths: dict[int, list[int]] = {0: []}
        children: dict[int, dict[int, list[int]]] = {0: {}}
        room = slot.header.max_length - slot.header.length
        for index, (draft, parent) in enumerate(zip(drafts, parents, strict=True), 1):
            if parent + 1 in paths and 0 <= draft < self._vocab_size and len(paths[parent + 1]) + 1 < room:
                paths[index], children[index] = [*paths[parent + 1], draft], {}
                children[parent + 1].setdefault(draft, []).append(index)
        nodes = {index: self._node(batch, entry, slot, index, path, batch.num_nodes) for index, path in paths.items()}
        return verify.Tree(nodes, children)

    def _sample(self, job: Job, entry: int, slot: Slot) -> None:
        tree, out, header = self._tree(job.batch, entry, slot), job.out, slot.header
        assert out.status is not None
        count = 0
        try:
            for index, token in self._emissions(job, entry, tree):
                node = tree.nodes[index]
                if job.mode is Mode.SAMPLE:
                    write_node_scores(node, token, out)
                for by_position, value in ((out.accepted_tokens, token), (out.accepted_nodes, index)):
                    if by_position is not None:
                        by_position[entry, count] = value
                out.new_tokens[entry] = slot.tokens[header.length] = token
                count, header.length = count + 1, header.length + 1
                (header.finish,) = slot.finish_reasons(node.history, [token])
                if header.finish:
                    break
        except BadRow as bad:
            header.finish, out.status[StatusRow.ERROR, entry] = FinishReason.ERROR, bad.error
        out.status[StatusRow.COUNT, entry], out.status[StatusRow.FINISH, entry] = count, header.finish

    def _emissions(self, job: Job, entry: int, tree: verify.Tree) -> verify.Emissions:
        args, batch = self._args, job.batch
        if job.mode is Mode.ELECT:
            return verify.follow(tree, lambda index: self._elect(job, tree.nodes[index]))
        rule = Acceptance.named(args.acceptance)
        is_chain = batch.draft_parents is None or batch.draft_parents[entry].tolist() == list(
            range(-1, batch.num_nodes - 2)
        )
        if is_chain and len(tree.nodes) > 1:
            if rule is Acceptance.RELAXED:
                return verify.follow(
                    tree,
                    partial(verify.relaxed_token, tree, top_n=args.relaxed_topk, margin=args.relaxed_delta),
                )
            filters, given = tree.nodes[0].filters, batch.draft_distributions
            rows = None if given is None else given[entry]
            if rule is not Acceptance.STRICT and rows is not None and not filters.greedy:
                distribution = cache(partial(self._draft_distribution, batch, rows, filters.temperature))
                if rule is Acceptance.BLOCK:
                    return verify.verify_block(tree, distribution)
                return verify.follow(tree, partial(verify.rejection_token, tree, distribution=distribution))
        return verify.follow(tree, lambda index: self._draw(job, tree.nodes[index]))

    def _draw(self, job: Job, node: Node) -> int:
        token = self._given(job, node.place)
        return node.draw() if token is None else token

    def _draft_distribution(self, batch: StepInputs, rows: Tensor, temperature: float, index: int) -> Tensor:
        row = rows[index].double()
        if batch.draft_logits is not None:
            row = ((row - row.max()) / temperature).softmax(0)
        if batch.draft_columns is None:
            return row
        columns = batch.draft_columns.long()
        return row[columns.clamp(0, len(row) - 1)].where((columns >= 0) & (columns < len(row)), 0)

    def _propose(self, job: Job, entry: int, slot: Slot) -> None:
        path = [] if job.batch.draft_ids is None else job.batch.draft_ids[entry].tolist()
        if slot.header.flags & Flag.BEAM or not all(0 <= token < self._vocab_size for token in path):
            return
        node = self._node(job.batch, entry, slot, 0, path, 1)
        try:
            if job.mode is Mode.PROPOSE_SHARED:
                job.out.new_tokens[entry] = node.draw()
            else:
                kept = keep(node.raw, Filters(node.filters.temperature if job.mode is Mode.PROPOSE_TEMPERED else 1.0))
                job.out.new_tokens[entry] = race(kept.ids, kept.logprobs, node.noise(Purpose.DRAFT))
        except BadRow:
            pass  # token 0 is a draft like any other

    def _nominate(self, job: Job, slots: list[int]) -> None:
        assert job.candidates is not None
        job.candidates[:, 0] = 0
        for entry, index in enumerate(slots):
            if (slot := self._running(index)) is not None:
                for node in self._tree(job.batch, entry, slot).nodes.values():
                    shards.nominate(node, job.candidates[node.place])

    def _elect(self, job: Job, node: Node) -> int:
        assert job.candidates is not None
        kept = keep(shards.elected_row(job.candidates[:, node.place], self._vocab_size), node.filters)
        return race(kept.ids, kept.logprobs, node.noise())

    def _beam_entry(
        self, job: Job, entry: int, slots: list[int], slot: Slot, is_group: Callable[[tuple[int, ...]], bool]
    ) -> None:
        """The request's last entry does the step for all of them."""
        assert job.out.status is not None
        first = entry - slot.header.sample
        group = slots[max(first, 0) : first + slot.header.num_beams]
        if first < 0 or not is_group(tuple(group)) or group[0] != slot.header.first_slot:
            job.out.status[StatusRow.ERROR, entry] = RowError.MISPLACED
        elif entry == first + len(group) - 1:
            nodes = [
                self._node(job.batch, first + beam, Slot(self._records[index]), 0, [], job.batch.num_nodes)
                for beam, index in enumerate(group)
            ]
            beams.advance_beams(nodes, group, first, self._beam_parents, job.out)

    def _is_beam_group(self, indices: Sequence[int]) -> bool:
        if not indices or not all(0 <= index < len(self._records) for index in indices):
            return False
        headers = [Slot(self._records[index]).header for index in indices]
        return all(
            (header.first_slot, header.sample, header.num_beams) == (indices[0], beam, len(indices))
            for beam, header in enumerate(headers)
        )


def _cleared(out: StepOutputs) -> StepOutputs:
    """The outputs as an entry that emits nothing leaves them, with stand-ins for a missing status and beams."""
    size = len(out.new_tokens.zero_())
    for by_position in (out.accepted_tokens, out.accepted_nodes):
        if by_position is not None:
            by_position.fill_(-1)
    status = out.new_tokens.new_empty(len(StatusRow), size) if out.status is None else out.status
    table = out.new_tokens.new_empty(size, len(BeamColumn)) if out.beams is None else out.beams
    return replace(out, status=status.zero_(), beams=table.zero_())
