"""One entry of an engine's step, with its results in the engine's layout."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from trt_sampler.backends.protocol import BackendConfig
from trt_sampler.backends.reference import verify
from trt_sampler.backends.reference.columns import read_slot
from trt_sampler.backends.reference.context import BadRow, best_first
from trt_sampler.backends.reference.draw import Kept, keep_all
from trt_sampler.backends.reference.node import Node, Rows, widened
from trt_sampler.backends.reference.proposals import Proposals
from trt_sampler.backends.reference.scores import unprocessed_logprobs
from trt_sampler.backends.reference.slot import Slot
from trt_sampler.features import NAMED, WARPERS, Flag, Use
from trt_sampler.layout import DraftKind, Score
from trt_sampler.step import columns
from trt_sampler.step.engine_tensors import ChainDrafts, EngineForm, EngineInputs, EngineOutputs, TreeDrafts


@torch.inference_mode()
def serve(
    config: BackendConfig, proposals: Proposals, form: EngineForm, inputs: EngineInputs, out: EngineOutputs
) -> None:
    size, width, inputs = form.size, form.nodes, _with_all_columns(form, inputs)
    out, verifier = replace(out, tokens=out.tokens.view(size, width)), verify.Verifier(config, proposals, size)
    flat = [out.logprob_ids, out.logprobs] if form.splits_logprobs else []
    if flat:
        ids, values = (each.new_empty(each.shape).view(len(inputs.logits), -1) for each in flat if each is not None)
        out = replace(out, logprob_ids=ids, logprobs=values)
    _clear(out, config.vocab_size)
    for entry, slot in _running(inputs, size):
        rows = _rows_of(inputs, entry)
        if (tree := _tree(config, form, inputs, entry, slot, rows)) is None:
            continue
        count = 0
        try:
            for index, token in _emissions(verifier, inputs, slot, tree):
                _write_scores(tree.nodes[index], token, out)
                _emit(out, entry, count, tree.nodes[index].row, token)
                count += 1
        except BadRow as bad:  # an engine cannot go without a token, so it gets token 0
            form.failures[bad.error] += 1
            if out.kept_counts is not None and out.kept_ids is not None:
                out.kept_counts[entry * width + count], out.kept_ids[entry * width + count, 0] = 1, 0
            _emit(out, entry, count, bad.row, 0)
            out.errors[entry], count = bad.error, count + 1
        out.counts[entry], out.rejected[entry] = count, max(len(rows) - count, 0)
    for split, table in zip(flat, (out.logprob_ids, out.logprobs), strict=False):
        assert split is not None
        assert table is not None
        torch.cat([table[:, 0], table[:, 1:].flatten()], out=split).nan_to_num_()


def _emit(out: EngineOutputs, entry: int, depth: int, row: int, token: int) -> None:
    out.tokens[entry, depth] = token
    if out.row_tokens is not None and out.emitted_rows is not None:
        out.row_tokens[row], out.emitted_rows[entry, depth : depth + 1] = token, row


@torch.inference_mode()
def propose(
    config: BackendConfig, proposals: Proposals, form: EngineForm, inputs: EngineInputs, out: EngineOutputs
) -> None:
    tokens, inputs = out.tokens.zero_(), _with_all_columns(form, inputs)
    rows = Rows(config.vocab_size, widened(inputs.logits, form.narrow), inputs.bitmask)
    for entry, index in _running(inputs, len(tokens)):
        slot = read_slot(inputs.columns, entry, index, config.vocab_size, inputs.records)
        header, depth = slot.header, slot.header.draft_depth
        _set_length(slot, form.length_bias - depth)
        if 0 <= depth < config.max_drafts and header.length > header.prefill_length:
            node = Node(rows, slot, proposals.path(index, depth), entry, entry)
            tokens[entry], _ = proposals.draw(DraftKind.FITTED, index, node)


def _with_all_columns(form: EngineForm, inputs: EngineInputs) -> EngineInputs:
    own = columns.of(by_entry=True, length=inputs.lengths, seed=inputs.seed, draft_depth=inputs.depth)
    return replace(inputs, columns=form.columns + inputs.columns + own)


def _running(inputs: EngineInputs, size: int) -> list[tuple[int, int]]:
    """Each entry that is not padding, with its slot."""
    slots = range(size) if inputs.slots is None else inputs.slots.tolist()
    return [(entry, slot) for entry, slot in enumerate(slots) if 0 <= slot < inputs.num_slots]


def _set_length(slot: Slot, change: int) -> None:
    """From the caller's length to that of the committed tokens."""
    header = slot.header
    header.length += change
    slot.is_out_of_range |= bool(header.tokens) and not 0 <= header.length <= header.tokens_width


def _clear(out: EngineOutputs, vocab_size: int) -> None:
    out.tokens.fill_(-1)[:, 0] = 0
    for counts in (out.counts, out.rejected, out.errors, out.ranks, out.kept_counts, out.row_tokens):
        if counts is not None:
            counts.zero_()
    if out.emitted_rows is not None:
        out.emitted_rows.fill_(-1)
    if out.logprob_ids is not None and out.logprobs is not None:
        out.logprob_ids[:] = torch.arange(out.logprobs.shape[1], device="cpu") % vocab_size
        out.logprobs.fill_(-math.inf)


def _rows_of(inputs: EngineInputs, entry: int) -> range:
    if not isinstance(inputs.drafts, ChainDrafts):
        width = 1 if inputs.drafts is None else inputs.drafts.input_ids.shape[1]
        return range(entry * width, (entry + 1) * width)
    first, end = inputs.drafts.first_rows[entry : entry + 2].tolist()
    return range(first, end) if first >= 0 and end <= len(inputs.logits) else range(0)


def _tree(
    config: BackendConfig, form: EngineForm, inputs: EngineInputs, entry: int, index: int, rows: range
) -> verify.Tree | None:
    """None for a chunk of an unfinished prefill. Drafts that come with a prefill's last chunk are placeholders."""
    slot = read_slot(inputs.columns, entry, index, config.vocab_size, inputs.records)
    header, width = slot.header, form.nodes
    if header.length + form.length_bias < header.prefill_length:
        return None
    _set_length(slot, form.length_bias - len(rows[1:]))
    drafts = []
    if isinstance(inputs.drafts, TreeDrafts):
        drafts = inputs.drafts.input_ids[entry, 1:].tolist()
    elif inputs.drafts is not None:
        ids, indices = inputs.drafts.input_ids.tolist(), inputs.drafts.input_indices
        places = (row if indices is None else int(indices[row]) for row in rows[1:width])
        drafts = [ids[place] if 0 <= place < len(ids) else -1 for place in places]
    overrides = inputs.bitmask, inputs.processed_logits, inputs.processed_rows
    tensors = Rows(config.vocab_size, inputs.logits, *overrides, processed_has_biases=True)

    def make(node: int, path: list[int]) -> Node:
        row = rows[node] if rows else -1
        # An engine has applied its own settings to a processed row. It knows nothing of the extra ones.
        mask = -1 if tensors.processed(row) is None else ~Flag.ADJUSTING | slot.extra_flags
        return Node(tensors, slot, path, row, entry * width + node, mask)

    room = width if header.length > header.prefill_length else 1
    return verify.Tree.grow(drafts, _parents(inputs, entry, len(drafts)), room, config.vocab_size, make)


def _parents(inputs: EngineInputs, entry: int, count: int) -> list[int]:
    """The draft that each draft follows: -1 for the root, and -2 for none."""
    tree = inputs.drafts
    if not isinstance(tree, TreeDrafts) or tree.first_children is None or tree.next_siblings is None:
        return list(range(-1, count - 1))
    parents, siblings = [-2] * count, tree.next_siblings[entry].tolist()
    for node, child in enumerate(tree.first_children[entry].tolist()):
        before = node
        while before < child <= count:
            parents[child - 1], before, child = node - 1, child, siblings[child]
    return parents


def _emissions(verifier: verify.Verifier, inputs: EngineInputs, slot: int, tree: verify.Tree) -> verify.Emissions:
    def draw(index: int) -> int:
        node = tree.nodes[index]
        token = node.draw()  # a bad row fails even if its token is given
        return token if inputs.given is None else int(inputs.given[node.row])

    if inputs.given is not None or not tree.is_chain:
        return verify.follow(tree, draw)
    logits = inputs.drafts.logits if isinstance(inputs.drafts, ChainDrafts) else None
    return verifier.chain(tree, slot, None if logits is None else verify.DraftRows(logits[slot], True), draw)


def _write_scores(node: Node, token: int, out: EngineOutputs) -> None:
    header, vocab_size = node.slot.header, len(node.raw)
    flags = header.score_flags
    # A row that is greedy by its temperature is reported as one that no filter has touched.
    is_cold = WARPERS["temperature"].use(header.temperature, vocab_size) == Use.GREEDY
    kept = keep_all(node.adjusted, 1.0) if is_cold and flags & (Score.PROCESSED | Score.KEPT_IDS) else node.kept
    if flags & Score.KEPT_IDS:
        _write_kept(kept, node.place, vocab_size, out)
    if out.logprob_ids is None or out.logprobs is None or out.ranks is None:
        return
    if flags & Score.PROCESSED:
        order, scores = node.adjusted if is_cold else node.processed, kept.dense_logprobs(vocab_size)
        logits = torch.full_like(order, -math.inf).index_put_((kept.ids,), order[kept.ids])
        tempered = logits / (1.0 if is_cold else header.temperature)
    elif flags & Score.ADJUSTED:
        order = logits = tempered = node.adjusted
        is_last = node.context.flags & NAMED["temperature_last"].flag
        scores = keep_all(order, 1.0 if is_last else node.temperature).dense_logprobs(vocab_size)
    else:
        order = logits = tempered = node.raw
        scores = unprocessed_logprobs(node)
    scores = tempered if flags & Score.LOGITS else scores

    width = out.logprobs.shape[1] - 1
    ids = node.slot.items(header.named_ids, max(min(header.num_named, width), 0)).tolist()
    ids = [token, *(ids or _best_ids(order, min(header.num_top, width)))]
    values = [float(scores[id_]) if 0 <= id_ < vocab_size else -math.inf for id_ in ids]
    spare = 1 + width - len(ids)
    out.logprob_ids[node.row] = out.logprob_ids.new_tensor(ids + [0] * spare)
    out.logprobs[node.row] = out.logprobs.new_tensor(values + [-math.inf] * spare)
    is_token = 0 <= token < vocab_size
    out.ranks[node.row] = ((logits >= logits[token]) & (logits > -math.inf)).sum() if is_token else vocab_size + 1


def _best_ids(row: Tensor, count: int) -> list[int]:
    """Where too few logits are finite, the lowest of the other ids follow them."""
    return [*best_first(row, count).tolist(), *(row[:count] == -math.inf).nonzero()[:, 0].tolist()][:count]


def _write_kept(kept: Kept, place: int, vocab_size: int, out: EngineOutputs) -> None:
    assert out.kept_counts is not None
    assert out.kept_ids is not None
    assert out.kept_masks is not None
    out.kept_counts[place] = len(kept.ids)
    if len(kept.ids) <= out.kept_ids.shape[1]:
        out.kept_ids[place, : len(kept.ids)] = kept.ids.sort().values
    else:
        bits = np.bincount(kept.ids.numpy(), minlength=vocab_size) > 0
        out.kept_masks[place] = torch.from_numpy(np.packbits(bits, bitorder="little"))
