"""The acceptance rules. Each yields (node, token) for what is emitted, and the caller stops it at a finish."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from trt_sampler.backends.protocol import BackendConfig
from trt_sampler.backends.reference.context import BadRow, best_first
from trt_sampler.backends.reference.draw import race
from trt_sampler.backends.reference.node import Node
from trt_sampler.features import Flag
from trt_sampler.layout import Acceptance, Purpose


@dataclass
class Tree:
    """An entry's reachable nodes by index. `children[i]` maps a draft id to the nodes that follow it."""

    nodes: dict[int, Node]
    children: dict[int, dict[int, list[int]]]

    @classmethod
    def grow(
        cls,
        drafts: list[int],
        parents: Iterable[int],
        room: int,
        vocab_size: int,
        make: Callable[[int, list[int]], Node],
    ) -> "Tree":
        """Leaves out drafts that are no token, that follow such a one, or that leave no `room` for another token."""
        paths: dict[int, list[int]] = {0: []}
        children: dict[int, dict[int, list[int]]] = {0: {}}
        for index, (draft, parent) in enumerate(zip(drafts, parents, strict=True), 1):
            if parent + 1 in paths and 0 <= draft < vocab_size and len(paths[parent + 1]) + 1 < room:
                paths[index], children[index] = [*paths[parent + 1], draft], {}
                children[parent + 1].setdefault(draft, []).append(index)
        return cls({index: make(index, path) for index, path in paths.items()}, children)

    def draft(self, index: int) -> int | None:
        """The one draft that follows this node, in a chain."""
        return next(iter(self.children[index]), None)


Emissions = Iterator[tuple[int, int]]
DraftDistribution = Callable[[int], Tensor]  # of the draft that follows a node: float64 [vocab_size]


def verify_chain(
    tree: Tree, config: BackendConfig, distribution: DraftDistribution | None, draw: Callable[[int], int]
) -> Emissions:
    """By the set rule. One that goes by probability is strict for a greedy or marked row, or without `distribution`."""
    if config.acceptance is Acceptance.RELAXED and len(tree.nodes) > 1:
        return follow(tree, partial(relaxed_token, tree, top_n=config.relaxed_top_n, margin=config.relaxed_margin))
    is_strict = tree.nodes[0].greedy or tree.nodes[0].context.flags & Flag.WATERMARK
    if not config.acceptance.by_probability or distribution is None or is_strict or len(tree.nodes) == 1:
        return follow(tree, draw)
    if config.acceptance is Acceptance.BLOCK:
        return verify_block(tree, cache(distribution))
    return follow(tree, partial(rejection_token, tree, distribution=cache(distribution)))


def draft_distribution(
    rows: Tensor, temperature: float | None, columns: Tensor | None, vocab_size: int, index: int
) -> Tensor:
    """`rows[index]` over the target's ids. With a temperature the rows are logits."""
    row = rows[index].double()
    if temperature is not None:
        row = ((row - row.max()) / temperature).softmax(0)
    columns = torch.arange(vocab_size, device="cpu") if columns is None else columns.long()
    return row[columns.clamp(0, len(row) - 1)].where((columns >= 0) & (columns < len(row)), 0)


def follow(tree: Tree, choose: Callable[[int], int]) -> Emissions:
    """The longest path on which each node's token is the next one's draft. With the draw itself, the strict rule."""

    def longest_from(index: int) -> list[tuple[int, int | None]]:
        node = tree.nodes[index]
        try:
            token = choose(index)
        except BadRow:
            return [(index, None)]
        (finish,) = node.slot.finish_reasons(node.history, [token])
        paths = map(longest_from, [] if finish else tree.children[index].get(token, []))
        return [(index, token), *max(paths, key=lambda path: (len(path), -path[-1][0]), default=[])]

    for index, token in longest_from(0):
        yield index, choose(index) if token is None else token  # a bad row raises when its turn comes


def relaxed_token(tree: Tree, index: int, top_n: int, margin: float) -> int:
    node, draft = tree.nodes[index], tree.draft(index)
    token = node.draw()
    if draft is None:
        return token
    row = node.processed
    close = draft in best_first(row, top_n) and row.max() - row[draft] <= margin
    return draft if close and (node.greedy or draft in node.kept.ids) else token


def rejection_token(tree: Tree, index: int, distribution: DraftDistribution) -> int:
    node = tree.nodes[index]
    ratio = _ratio(tree, index, distribution)
    if ratio is None:
        return node.draw()
    draft = tree.draft(index)
    assert draft is not None
    if node.noise(Purpose.ACCEPTANCE).uniform() < ratio:
        return draft
    return _draw_residual(node, _residual(node, 1.0, distribution(index)))


def verify_block(tree: Tree, distribution: DraftDistribution) -> Emissions:
    """Block verification (Sun et al. 2024): the last node that passes its own test ends the accepted prefix."""
    weight, index = 1.0, 0
    last, last_residual = 0, None
    while True:
        node = tree.nodes[index]
        try:
            ratio = _ratio(tree, index, distribution)
        except BadRow:  # the draft ends here, and the row fails only if the step gets this far
            ratio = None
        residual = None if ratio is None else _residual(node, weight, distribution(index))
        mass = 0.0 if residual is None else float(residual.sum())
        chance = weight if residual is None else mass / (mass + (1 - weight)) if mass > 0 else 0.0
        if index == 0 or node.noise(Purpose.ACCEPTANCE).uniform() < chance:
            last, last_residual = index, residual
        if ratio is None:
            break
        weight, index = min(weight * ratio, 1.0), index + 1
    for index in range(last):
        draft = tree.draft(index)
        assert draft is not None
        yield index, draft
    node = tree.nodes[last]
    yield last, node.draw() if last_residual is None else _draw_residual(node, last_residual)


def _ratio(tree: Tree, index: int, distribution: DraftDistribution) -> float | None:
    """p / q of the draft after this node. None without a draft, or with one that q could not have given."""
    draft = tree.draft(index)
    if draft is None:
        return None
    q = float(distribution(index)[draft])
    if not 0 < q < math.inf:
        return None
    kept = tree.nodes[index].kept
    return float(kept.logprobs[kept.ids == draft].exp().sum()) / q


def _residual(node: Node, weight: float, q: Tensor) -> Tensor:
    """max(weight * p - q, 0) over the kept tokens. A q that is not a probability counts as 0."""
    return (weight * node.kept.logprobs.exp() - q[node.kept.ids].nan_to_num(0.0).clamp(min=0)).clamp(min=0)


def _draw_residual(node: Node, residual: Tensor) -> int:
    if not torch.any(residual > 0):  # p and q agree to within rounding, or q is no distribution
        return node.draw(Purpose.RESIDUAL)
    return race(node.kept.ids, residual.log(), node.noise(Purpose.RESIDUAL))
