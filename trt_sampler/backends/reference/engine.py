"""One entry of an engine's step, with its results in the engine's layout."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from trt_sampler.backends.protocol import BackendConfig
from trt_sampler.backends.reference import verify
from trt_sampler.backends.reference.columns import read_slot
from trt_sampler.backends.reference.context import BadRow, best_first
from trt_sampler.backends.reference.draw import Kept, keep_all
from trt_sampler.backends.reference.node import Node, Rows
from trt_sampler.backends.reference.scores import unprocessed_logprobs
from trt_sampler.features import WARPERS, Flag, Use
from trt_sampler.layout import Score
from trt_sampler.step.engine_tensors import EngineInputs, EngineOutputs


@torch.inference_mode()
def serve(config: BackendConfig, width: int, inputs: EngineInputs, out: EngineOutputs) -> None:
    size = len(out.tokens)
    out = replace(out, tokens=out.tokens.view(size, width))
    _clear(out, config.vocab_size)
    for entry, slot in enumerate(range(size) if inputs.slots is None else inputs.slots.tolist()):
        rows = _rows_of(inputs, entry)
        tree = _tree(config, inputs, entry, slot, rows, width) if 0 <= slot < inputs.num_slots else None
        if tree is None:
            continue
        count = 0
        try:
            for index, token in _emissions(config, inputs, slot, tree):
                _write_scores(tree.nodes[index], token, out)
                out.tokens[entry, count], count = token, count + 1
        except BadRow as bad:  # an engine cannot go without a token, so it gets token 0
            inputs.failures[bad.error] += 1
            if out.kept_counts is not None and out.kept_ids is not None:
                out.kept_counts[entry * width + count], out.kept_ids[entry * width + count, 0] = 1, 0
            out.tokens[entry, count], count = 0, count + 1
        out.counts[entry], out.rejected[entry] = count, max(len(rows) - count, 0)


def _clear(out: EngineOutputs, vocab_size: int) -> None:
    out.tokens.fill_(-1)[:, 0] = 0
    for counts in (out.counts, out.rejected, out.ranks, out.kept_counts):
        if counts is not None:
            counts.zero_()
    if out.logprob_ids is not None and out.logprobs is not None:
        out.logprob_ids[:] = torch.arange(out.logprobs.shape[1], device="cpu") % vocab_size
        out.logprobs.fill_(-math.inf)


def _rows_of(inputs: EngineInputs, entry: int) -> range:
    if inputs.drafts is None:
        return range(entry, entry + 1)
    first, end = inputs.drafts.first_rows[entry : entry + 2].tolist()
    return range(first, min(end, len(inputs.logits))) if first >= 0 else range(0)


def _tree(
    config: BackendConfig, inputs: EngineInputs, entry: int, index: int, rows: range, width: int
) -> verify.Tree | None:
    """None for a chunk of an unfinished prefill. Drafts that come with a prefill's last chunk are placeholders."""
    slot = read_slot(inputs.columns, entry, index, config.vocab_size, inputs.records)
    header = slot.header
    if header.length + inputs.length_bias < header.prefill_length:
        return None
    header.length += inputs.length_bias - len(rows[1:])
    drafts = []
    if inputs.drafts is not None:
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
    return verify.Tree.grow(drafts, range(-1, len(drafts) - 1), room, config.vocab_size, make)


def _emissions(config: BackendConfig, inputs: EngineInputs, slot: int, tree: verify.Tree) -> verify.Emissions:
    distribution = None
    if inputs.drafts is not None and inputs.drafts.logits is not None:
        rows, temperature = inputs.drafts.logits[slot], tree.nodes[0].temperature
        distribution = partial(verify.draft_distribution, rows, temperature, None, config.vocab_size)
    return verify.verify_chain(tree, config, distribution, lambda index: tree.nodes[index].draw())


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
    out.ranks[node.row] = ((logits >= logits[token]) & (logits > -math.inf)).sum()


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
