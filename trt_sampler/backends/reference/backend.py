"""Runs each mode of the step on the CPU, one entry after another."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import c_int64
from dataclasses import replace
from functools import cache, partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from trt_sampler.backends.protocol import BackendConfig, ForDraw
from trt_sampler.backends.reference import beams, engine, filtered, shards, verify
from trt_sampler.backends.reference.columns import read_slot
from trt_sampler.backends.reference.context import BadRow
from trt_sampler.backends.reference.draw import keep, race
from trt_sampler.backends.reference.node import Node, Rows, widened
from trt_sampler.backends.reference.proposals import Proposals
from trt_sampler.backends.reference.scores import write_scores
from trt_sampler.backends.reference.slot import Slot
from trt_sampler.common.constants import BEAM_SEARCH_PAD_TOKEN, NUMBERS_PER_DRAW
from trt_sampler.features import HEADER_INTS, Flag
from trt_sampler.layout import BeamColumn, DraftKind, FinishReason, Mode, RowError, StatusRow, Ties
from trt_sampler.step import SlotTable, StepInputs, StepOutputs
from trt_sampler.step.columns import Columns
from trt_sampler.step.engine_tensors import EngineForm, EngineInputs, EngineOutputs

_PROPOSED_UNDER = {DraftKind.TEMPERED: Flag.TEMPERATURE, DraftKind.FILTERED: filtered.FILTERED_UNDER}


class ReferenceHostBuffer:
    def post(self, buffer: Tensor) -> None:
        self._results = buffer.numpy().copy()

    def collect(self) -> np.ndarray:
        return self._results


class ReferenceBackend:
    """Its calls run in inference mode, which lets them write outputs that were made in either mode."""

    def __init__(self, config: BackendConfig, table: SlotTable | None) -> None:
        self._config, self._vocab_size = config, config.vocab_size
        self.proposals = Proposals(config)
        if table is not None:
            self._records, self._beam_parents = table.records.numpy(), table.beam_parents

    @torch.inference_mode()
    def sample(self, inputs: StepInputs, out: StepOutputs, given: Tensor | None = None) -> None:
        out, indices = _cleared(out), inputs.slots.tolist()
        is_group = cache(self._is_beam_group)  # each of a request's beams asks
        with self._all_or_nothing(indices):
            for entry, slot in self._running(indices):
                if slot.header.flags & Flag.BEAMS:
                    self._advance_beam(inputs, out, entry, indices, slot, is_group)
                else:
                    tree = self._tree(inputs, entry, slot)
                    _commit(tree, self._emissions(inputs, entry, tree, given), entry, out)

    @torch.inference_mode()
    def propose(self, kind: DraftKind, inputs: StepInputs, tokens: Tensor, probs: Tensor | None = None) -> None:
        tokens.zero_()
        if probs is not None:
            probs.zero_()[:, 0] = 1
        narrow, indices = inputs.logits_map, inputs.slots.tolist()
        inputs = replace(inputs, logits=widened(inputs.logits, narrow))
        mask = _PROPOSED_UNDER.get(kind, ~Flag.PROCESSORS)  # a draft is only a guess, so it needs no processor
        for entry, slot in self._running(indices):
            path = [] if inputs.draft_ids is None else inputs.draft_ids[entry].tolist()
            if slot.header.flags & Flag.BEAMS or not all(0 <= token < self._vocab_size for token in path):
                continue
            node = self._node(inputs, entry, slot, 1, 0, path, mask)
            tokens[entry], kept = self.proposals.draw(kind, indices[entry], node)
            if probs is not None and kept is not None:
                columns = kept.ids if narrow is None else narrow.columns[kept.ids]
                probs[entry].zero_()[columns] = kept.logprobs.exp().float()

    def keep_proposals(self) -> None:
        self.proposals.are_kept = True

    @torch.inference_mode()
    def nominate(self, inputs: StepInputs, candidates: Tensor) -> None:
        candidates[:, 0] = 0
        for entry, slot in self._running(inputs.slots.tolist()):
            for node in self._tree(inputs, entry, slot).nodes.values():
                shards.nominate(node, candidates[node.place])

    @torch.inference_mode()
    def elect(self, inputs: StepInputs, candidates: Tensor, out: StepOutputs) -> None:
        def choose(tree: verify.Tree, index: int) -> int:
            node = tree.nodes[index]
            kept = keep(shards.elected_row(candidates[:, node.place], self._vocab_size), node.context)
            return race(kept.ids, kept.logprobs, node.noise())

        out, indices = replace(_cleared(out), scores=None), inputs.slots.tolist()
        with self._all_or_nothing(indices):
            for entry, slot in self._running(indices):
                tree = self._tree(inputs, entry, slot)
                _commit(tree, verify.follow(tree, partial(choose, tree)), entry, out)

    @torch.inference_mode()
    def sample_rows(self, logits: Tensor, columns: Columns, out: StepOutputs, given: Tensor | None = None) -> None:
        out = _cleared(out)
        assert out.status is not None
        for row in range(len(logits)):
            node = self._node_without_slot(logits, columns, row)
            try:
                token = self._draw(node, given)
                _ = node.kept  # a bad row fails even if its token is given
                write_scores(node, token, out)
                out.new_tokens[row], out.status[StatusRow.COUNT, row] = token, 1
            except BadRow as bad:
                out.status[StatusRow.FINISH, row], out.status[StatusRow.ERROR, row] = FinishReason.ERROR, bad.error

    @torch.inference_mode()
    def filter_rows(
        self, logits: Tensor, columns: Columns, out: Tensor, ties: Ties, as_probs: bool, for_draw: ForDraw | None = None
    ) -> None:
        for row in range(len(logits)):
            node = self._node_without_slot(logits, columns, row)
            is_good = filtered.write_row(node, ties, out[row], as_probs=as_probs)
            if for_draw is not None:
                out[row, 0] += not is_good
                for_draw.is_bad[row] = not is_good
                for_draw.first_numbers[row : row + 1] = c_int64(node.slot.header.seed * NUMBERS_PER_DRAW).value

    def prepare_for_engine(self, form: EngineForm) -> Callable[..., None]:
        run, count = engine.serve if form.mode is Mode.ENGINE else engine.propose, len(form.outputs)

        def launch(*arguments: Any) -> None:
            out = EngineOutputs(**dict(zip(form.outputs, arguments, strict=False)))
            run(self._config, self.proposals, form, EngineInputs.of(form.drafts, *arguments[count:]), out)

        return launch

    def form_of(self, *tensors: object) -> tuple[Hashable, int, bool]:
        layouts = ((t.shape, t.stride(), t.dtype, t.device) if isinstance(t, Tensor) else type(t) for t in tensors)
        return cast(Hashable, tuple(layouts)), 0, False

    @torch.inference_mode()
    def trace_beams(self, slots: Tensor, out: Tensor) -> None:
        out.fill_(BEAM_SEARCH_PAD_TOKEN)
        indices = slots.tolist()
        if self._is_beam_group(indices):
            beams.trace_beams([Slot.of(self._records[index]) for index in indices], self._beam_parents[indices], out)

    def make_host_buffer(self, size: int) -> ReferenceHostBuffer:
        return ReferenceHostBuffer()

    def wait_for_launches(self, *, own_stream: bool) -> None:
        pass

    @contextmanager
    def _all_or_nothing(self, indices: list[int]) -> Iterator[None]:
        """No interrupt can split a launch, so none may split this."""
        slots = [index for index in indices if 0 <= index < len(self._records)]
        headers = [Slot.of(self._records[slot]).header for slot in slots]
        used = max((header.tokens // 4 + header.length for header in headers), default=0)
        before = self._records[slots, : max(used, HEADER_INTS)]
        try:
            yield
        except BaseException:
            self._records[slots, : before.shape[1]] = before
            raise

    def _running(self, indices: list[int]) -> Iterator[tuple[int, Slot]]:
        for entry, index in enumerate(indices):
            if 0 <= index < len(self._records) and not (slot := Slot.of(self._records[index])).header.finish:
                yield entry, slot

    def _draw(self, node: Node, given: Tensor | None) -> int:
        token = -1 if given is None else int(given[node.place])
        return token if 0 <= token < self._vocab_size else node.draw()

    def _node(
        self, inputs: StepInputs, entry: int, slot: Slot, nodes: int, index: int, path: list[int], mask: int = -1
    ) -> Node:
        rows = Rows(
            self._vocab_size,
            inputs.logits,
            inputs.bitmask,
            inputs.processed_logits,
            inputs.processed_rows,
            inputs.vocab_offset,
        )
        first = entry * nodes if inputs.logits_rows is None else int(inputs.logits_rows[entry])
        return Node(rows, slot, path, first + index if first >= 0 else -1, entry * nodes + index, mask)

    def _node_without_slot(self, logits: Tensor, columns: Columns, row: int) -> Node:
        return Node(Rows(self._vocab_size, logits), read_slot(columns, row, row, self._vocab_size), [], row, row)

    def _tree(self, inputs: StepInputs, entry: int, slot: Slot) -> verify.Tree:
        drafts = [] if inputs.draft_ids is None else inputs.draft_ids[entry].tolist()
        room, make = (
            slot.header.max_length - slot.header.length,
            partial(self._node, inputs, entry, slot, inputs.num_nodes),
        )
        return verify.Tree.grow(drafts, _parents(inputs, entry), room, self._vocab_size, make)

    def _emissions(self, inputs: StepInputs, entry: int, tree: verify.Tree, given: Tensor | None) -> verify.Emissions:
        def draw(index: int) -> int:
            return self._draw(tree.nodes[index], given)

        if not tree.is_chain:
            return verify.follow(tree, draw)
        rows = None if inputs.draft_distributions is None else inputs.draft_distributions[entry]
        dense = None if rows is None else verify.DraftRows(rows, inputs.draft_probs is None, inputs.draft_columns)
        verifier = verify.Verifier(self._config, self.proposals, len(inputs.slots))
        return verifier.chain(tree, int(inputs.slots[entry]), dense, draw)

    def _advance_beam(
        self,
        inputs: StepInputs,
        out: StepOutputs,
        entry: int,
        indices: list[int],
        slot: Slot,
        is_group: Callable[[tuple[int, ...]], bool],
    ) -> None:
        """The request's last entry does the step for all of them."""
        assert out.status is not None
        first = entry - slot.header.sample
        group = indices[max(first, 0) : first + slot.header.num_beams]
        if first < 0 or not is_group(tuple(group)) or group[0] != slot.header.first_slot:
            out.status[StatusRow.ERROR, entry] = RowError.MISPLACED
        elif entry == first + len(group) - 1:
            nodes = [
                self._node(inputs, first + beam, Slot.of(self._records[index]), inputs.num_nodes, 0, [])
                for beam, index in enumerate(group)
            ]
            beams.advance_beams(nodes, group, first, self._beam_parents, out)

    def _is_beam_group(self, indices: Sequence[int]) -> bool:
        if not indices or not all(0 <= index < len(self._records) for index in indices):
            return False
        headers = [Slot.of(self._records[index]).header for index in indices]
        return all(
            (header.first_slot, header.sample, header.num_beams) == (indices[0], beam, len(indices))
            for beam, header in enumerate(headers)
        )


def _parents(inputs: StepInputs, entry: int) -> list[int]:
    return (
        list(range(-1, inputs.num_nodes - 2)) if inputs.draft_parents is None else inputs.draft_parents[entry].tolist()
    )


def _commit(tree: verify.Tree, emissions: verify.Emissions, entry: int, out: StepOutputs) -> None:
    assert out.status is not None
    slot, count = tree.nodes[0].slot, 0
    header = slot.header
    try:
        for index, token in emissions:
            node = tree.nodes[index]
            write_scores(node, token, out)
            for by_position, value in ((out.accepted_tokens, token), (out.accepted_nodes, index)):
                if by_position is not None:
                    by_position[entry, count] = value
            out.new_tokens[entry] = slot.tokens(header.length + 1)[-1] = token
            count, header.length = count + 1, header.length + 1
            (header.finish,) = slot.finish_reasons(node.history, [token])
            if header.finish:
                break
    except BadRow as bad:
        header.finish, out.status[StatusRow.ERROR, entry] = FinishReason.ERROR, bad.error
    out.status[StatusRow.COUNT, entry], out.status[StatusRow.FINISH, entry] = count, header.finish


def _cleared(out: StepOutputs) -> StepOutputs:
    """The outputs as an entry that emits nothing leaves them, with stand-ins for a missing status and beams."""
    size = len(out.new_tokens.zero_())
    for by_position in (out.accepted_tokens, out.accepted_nodes):
        if by_position is not None:
            by_position.fill_(-1)
    status = out.new_tokens.new_empty(len(StatusRow), size) if out.status is None else out.status
    table = out.new_tokens.new_empty(size, len(BeamColumn)) if out.beams is None else out.beams
    return replace(out, status=status.zero_(), beams=table.zero_())
