"""The acceptance rules. Each yields (node, token) for what is emitted, and the caller stops it at a finish."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from trt_sampler.backends.protocol import BackendConfig
from trt_sampler.backends.reference.context import BadRow, best_first, unpack
from trt_sampler.backends.reference.draw import race
from trt_sampler.backends.reference.node import Node
from trt_sampler.backends.reference.proposals import Proposal, Proposals
from trt_sampler.common.constants import CHECKED_PROBS, PROBS_TOLERANCE
from trt_sampler.features import Flag
from trt_sampler.layout import Acceptance, DraftKind, Purpose


@dataclass
class Tree:
    """An entry's reachable nodes by index. `children[i]` maps a draft id to the nodes that follow it."""

    nodes: dict[int, Node]
    children: dict[int, dict[int, list[int]]]
    is_chain: bool

    @classmethod
    def grow(
        cls,
        drafts: list[int],
        parents: list[int],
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
        return cls(
            {index: make(index, path) for index, path in paths.items()},
            children,
            parents == list(range(-1, len(parents) - 1)),
        )

    def draft(self, index: int) -> int | None:
        """The one draft that follows this node, in a chain."""
        return next(iter(self.children[index]), None)


Emissions = Iterator[tuple[int, int]]
Choose = Callable[[int], int]  # a node's token
Drafted = Callable[[int], tuple[int, Tensor] | None]  # the draft after a node, with its float64 [vocab_size] q


@dataclass(frozen=True)
class DraftRows:
    """The dense distributions that a caller gives for an entry's drafts.

    columns: for a drafter with its own vocabulary, each id's column.
    """

    rows: Tensor
    are_logits: bool
    columns: Tensor | None = None

    def distribution(self, node: Node, drawn: Proposal | None, vocab_size: int) -> Tensor | None:
        """Over the target's ids. None where the row is no distribution, or not the one that `drawn` came from."""
        kinds = (DraftKind.TEMPERED,) if self.are_logits else (DraftKind.TEMPERED, DraftKind.FILTERED)
        if node.depth >= len(self.rows) or (drawn is not None and drawn.kind not in kinds):
            return None
        row = self.rows[node.depth].double()
        if self.are_logits:
            own = node.slot.header.draft_temperature
            scale = 1 / (own if own > 0 else node.temperature) if drawn is None else drawn.scale
            row = ((row - row.max()) * scale).softmax(0)
        elif not _looks_like_distribution(row):
            return None
        columns = torch.arange(vocab_size, device="cpu") if self.columns is None else self.columns.long()
        q = row[columns.clamp(0, len(row) - 1)].where((columns >= 0) & (columns < len(row)), 0)
        if node.bitmask is None:
            return q
        # Engines withdraw a draft that the grammar forbids, so those that arrive come from the allowed part.
        q = q.where(unpack(node.bitmask, vocab_size), 0)
        return q / q.sum()


def _looks_like_distribution(row: Tensor) -> bool:
    """By its first columns alone, since reading all of them would double the time of a step."""
    seen = row[:CHECKED_PROBS]
    least = 1 - PROBS_TOLERANCE if len(row) <= CHECKED_PROBS else 0
    return bool((seen >= 0).all() and least <= seen.sum() <= 1 + PROBS_TOLERANCE)


@dataclass(frozen=True)
class Verifier:
    """What a launch's entries are verified with."""

    config: BackendConfig
    proposals: Proposals
    batch_size: int

    def chain(self, tree: Tree, slot: int, given: DraftRows | None, draw: Choose) -> Emissions:
        """By the drafts' own proposals if they have some, and else by the set rule."""
        config, root = self.config, tree.nodes[0]
        if config.acceptance is Acceptance.RELAXED and len(tree.nodes) > 1:
            return follow(tree, partial(relaxed_token, tree, top_n=config.relaxed_top_n, margin=config.relaxed_margin))
        if root.greedy:
            return follow(tree, draw)
        if proposed := self._proposed(tree, slot):
            for index, proposal in enumerate(proposed):
                self.proposals.learn(tree.nodes[index], proposal, self.batch_size)
            if proposed[0].kind is DraftKind.SHARED or self.proposals.must_repeat(root):
                return follow(tree, draw)
            drafts = {index: (each.token, each.distribution(config.vocab_size)) for index, each in enumerate(proposed)}
            return follow(tree, block_tokens(tree, drafts.get, draw, closing=len(proposed) - 1))
        if given is None or not config.acceptance.by_probability or root.context.flags & Flag.WATERMARK:
            return follow(tree, draw)

        def drafted(index: int) -> tuple[int, Tensor] | None:
            node, draft = tree.nodes[index], tree.draft(index)
            q = None if draft is None else given.distribution(node, self.proposals.find(slot, node), config.vocab_size)
            return None if draft is None or q is None else (draft, q)

        if config.acceptance is Acceptance.BLOCK:
            return follow(tree, block_tokens(tree, drafted, draw))
        return follow(tree, partial(rejection_token, tree, drafted, draw))

    def _proposed(self, tree: Tree, slot: int) -> list[Proposal]:
        """The proposals of the leading nodes, as far as the chain follows them.

        The last one counts even if the caller has dropped or replaced its draft. That choice may have depended on
        the draft, so passing over it would bias the output.
        """
        found: list[Proposal] = []
        for index, node in tree.nodes.items():
            proposal = self.proposals.find(slot, node)
            if proposal is None or not proposal.ids or (found and proposal.kind is not found[0].kind):
                break
            found.append(proposal)
            if tree.draft(index) != proposal.token:
                break
        return found


def follow(tree: Tree, choose: Choose) -> Emissions:
    """The longest path on which each node's token is the next one's draft. With the draw itself, the strict rule."""

    def longest_from(index: int) -> list[tuple[int, int | BadRow]]:
        node = tree.nodes[index]
        try:
            token = choose(index)
        except BadRow as bad:
            bad.row = node.row
            return [(index, bad)]
        (finish,) = node.slot.finish_reasons(node.history, [token])
        paths = map(longest_from, [] if finish else tree.children[index].get(token, []))
        return [(index, token), *max(paths, key=lambda path: (len(path), -path[-1][0]), default=[])]

    for index, token in longest_from(0):
        if isinstance(token, BadRow):  # it raises when its turn comes
            raise token
        yield index, token


def relaxed_token(tree: Tree, index: int, top_n: int, margin: float) -> int:
    node, draft = tree.nodes[index], tree.draft(index)
    token = node.draw()
    if draft is None:
        return token
    row = node.processed
    close = draft in best_first(row, top_n) and row.max() - row[draft] <= margin
    return draft if close and (node.greedy or draft in node.kept.ids) else token


def rejection_token(tree: Tree, drafted: Drafted, draw: Choose, index: int) -> int:
    node = tree.nodes[index]
    if (found := _with_ratio(node, drafted(index))) is None:
        return draw(index)
    draft, q, ratio = found
    return draft if node.noise(Purpose.ACCEPTANCE).uniform() < ratio else _draw_residual(node, _residual(node, 1.0, q))


def block_tokens(tree: Tree, drafted: Drafted, draw: Choose, closing: int | None = None) -> Choose:
    """Block verification (Sun et al. 2024): the last node that passes its own test ends the accepted prefix.

    The block ends at a node without a draft, or else at `closing`, which also tests whether the whole block stands.
    Nodes after it draw as usual.
    """
    weight = 1.0
    passed: list[Callable[[], int]] = []  # the drafts so far
    chosen: list[Callable[[], int]] = []  # a token for each node up to the last that can stop
    for index, node in tree.nodes.items():
        coin = node.noise(Purpose.ACCEPTANCE).uniform()
        try:
            found = _with_ratio(node, drafted(index))
        except BadRow:  # the draft ends here, and the row fails only if the step gets this far
            found = None
        if found is None:
            chosen = list(passed) if coin < weight else chosen
            break
        draft, q, ratio = found
        residual = _residual(node, weight, q)
        mass = float(residual.sum())
        stops = 1.0 if index == 0 else mass / (mass + (1 - weight)) if mass > 0 else 0.0
        weight = min(weight * ratio, 1.0)
        stands = weight if index == closing else 0.0
        if coin < stands + (1 - stands) * stops:
            chosen = [*passed, partial(int, draft) if coin < stands else partial(_draw_residual, node, residual)]
        if index == closing:
            break
        passed.append(partial(int, draft))
    return lambda index: chosen[index]() if index < len(chosen) else draw(index)


def _with_ratio(node: Node, drafted: tuple[int, Tensor] | None) -> tuple[int, Tensor, float] | None:
    """Adds p / q of the draft. None without a draft, or with one that q could not have given."""
    if drafted is None:
        return None
    draft, q = drafted
    if not 0 < q[draft] < math.inf:
        return None
    return draft, q, float(node.kept.logprobs[node.kept.ids == draft].exp().sum() / q[draft])


def _residual(node: Node, weight: float, q: Tensor) -> Tensor:
    """max(weight * p - q, 0) over the kept tokens. A q that is not a probability counts as 0."""
    return (weight * node.kept.logprobs.exp() - q[node.kept.ids].nan_to_num(0.0).clamp(min=0)).clamp(min=0)


def _draw_residual(node: Node, residual: Tensor) -> int:
    if not torch.any(residual > 0):  # p and q agree to within rounding, or q is no distribution
        return node.draw(Purpose.RESIDUAL)
    return race(node.kept.ids, residual.log(), node.noise(Purpose.RESIDUAL))
