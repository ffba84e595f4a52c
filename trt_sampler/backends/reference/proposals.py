"""Drawing a draft, remembering what it was drawn from, and fitting the scale of the drafter's logits.

Any proposal is lossless if the draft is verified against that very distribution. So a draft is drawn from the
drafter's best few tokens, which are kept by slot and depth until the verification reads them.
"""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from trt_sampler.backends.protocol import BackendConfig
from trt_sampler.backends.reference.context import BadRow, best_first
from trt_sampler.backends.reference.draw import Kept, race
from trt_sampler.backends.reference.features import top_p_decay
from trt_sampler.backends.reference.filtered import keep_with_ties
from trt_sampler.backends.reference.node import Node
from trt_sampler.common.constants import PROPOSAL_SIZE
from trt_sampler.features import NAMED, Flag
from trt_sampler.features.feature import fp32
from trt_sampler.layout import DraftKind, Purpose, Ties

# What the drafter's logits may be multiplied by. The last one is as good as a greedy draft.
SCALES = [*(fp32(2 ** (step / 4)) for step in range(-6, 9)), 256.0]
_PREFERENCE = torch.tensor([2**-9 * (scale == 1) for scale in SCALES], dtype=torch.float64, device="cpu")
_MEMORY = 256  # about how many drafts of one depth the fit remembers

_TOP_K, _TOP_P = NAMED["top_k"].flag, NAMED["top_p"].flag


@dataclass(frozen=True)
class Proposal:
    """A draft, and how it was drawn.

    scale:  what the logits were multiplied by: the fitted scale, or for DraftKind.TEMPERED 1 / temperature.
    ids:    the drafter's best tokens, best first, if the draft was drawn with the fitted scale.
    scaled: their scaled logits over the temperature, less the best.
    kept:   how many of them the filters kept.
    """

    token: int
    kind: DraftKind = DraftKind.SHARED
    scale: float = 1.0
    ids: list[int] = field(default_factory=list)
    scaled: list[float] = field(default_factory=list)
    kept: int = 0

    def distribution(self, vocab_size: int) -> Tensor:
        q = torch.zeros(vocab_size, dtype=torch.float64, device="cpu")
        q[self.ids[: self.kept]] = q.new_tensor(self.scaled[: self.kept]).softmax(0)
        return q


class Proposals:
    """Each slot's latest drafts, and for each depth the chance that a draft would have stood under each scale."""

    def __init__(self, config: BackendConfig) -> None:
        self._config = config
        self.are_kept = False
        self._drawn: dict[tuple[int, int], tuple[tuple[int, int, int], Proposal]] = {}
        self._chances = torch.zeros(config.max_drafts, len(SCALES), dtype=torch.float64, device="cpu")
        self._chances_at_draw = self._chances.clone()

    def scale_at(self, depth: int) -> float:
        return SCALES[int((self._chances[depth] + _PREFERENCE).argmax())]

    def path(self, slot: int, depth: int) -> list[int]:
        """The slot's latest drafts up to this depth."""
        return [self._drawn[slot, at][1].token if (slot, at) in self._drawn else 0 for at in range(depth)]

    def find(self, slot: int, node: Node) -> Proposal | None:
        """What was drawn to follow this node of a chain. One for another request or position is stale."""
        tag, proposal = self._drawn.get((slot, node.depth), (None, None))
        return proposal if tag == _tag(node) else None

    def draw(self, kind: DraftKind, slot: int, node: Node) -> tuple[int, Kept | None]:
        """Returns the draft, and for DraftKind.FILTERED its distribution. A bad row drafts token 0."""
        has_room, kept = self.are_kept and node.depth < self._config.max_drafts, None
        try:
            if kind in (DraftKind.TEMPERED, DraftKind.FILTERED):
                kept = keep_with_ties(node.raw, node.context, Ties.KEPT if kind is DraftKind.FILTERED else Ties.SPLIT)
                token = race(kept.ids, kept.logprobs, node.noise(Purpose.DRAFT))
                proposal = Proposal(token) if node.greedy else Proposal(token, kind, 1 / node.temperature)
            elif kind is DraftKind.FITTED and has_room and not node.greedy:
                proposal = self._draw_fitted(node)
            else:
                proposal = Proposal(node.draw())
        except BadRow:
            proposal = Proposal(0)
        if has_room:
            self._drawn[slot, node.depth] = _tag(node), proposal
        return proposal.token, kept

    def must_repeat(self, node: Node) -> bool:
        """Whether the node's token has to be that of plain decoding."""
        is_marked = node.context.flags & Flag.WATERMARK
        return bool(node.slot.header.must_repeat or is_marked or not self._config.acceptance.by_probability)

    def learn(self, node: Node, proposal: Proposal, batch_size: int) -> None:
        """Moves each scale's chance towards the overlap of the target with what that scale would have proposed.

        The step is measured from the chances at the draw, so that the order of a batch's rows does not matter.
        """
        try:
            p = node.kept.dense_logprobs(len(node.raw))[proposal.ids].exp()
        except BadRow:
            return
        weights = (p.new_tensor(SCALES)[:, None] / proposal.scale * p.new_tensor(proposal.scaled)).exp()
        if node.context.flags & _TOP_P:
            weights *= weights.cumsum(1) - weights < top_p_decay.current(node.context) * weights.sum(1, keepdim=True)
        overlaps = (weights / weights.sum(1, keepdim=True)).minimum(p).sum(1)
        self._chances[node.depth] += (overlaps - self._chances_at_draw[node.depth]) / max(_MEMORY, batch_size)

    def _draw_fitted(self, node: Node) -> Proposal:
        """Under all of the request's settings, with the logits scaled and a top-k that fits the proposal."""
        scale = self.scale_at(node.depth)
        self._chances_at_draw[node.depth] = self._chances[node.depth]
        header = node.slot.header
        size = min(header.top_k if node.context.flags & _TOP_K else math.inf, PROPOSAL_SIZE)
        node = node.with_header(flags=header.flags | _TOP_K, top_k=size, temperature=header.temperature / scale)
        kind = DraftKind.SHARED if self.must_repeat(node) else DraftKind.FITTED
        token = node.draw(Purpose.TARGET if kind is DraftKind.SHARED else Purpose.DRAFT)
        ids = best_first(node.processed, int(size))
        scaled = (node.processed[ids].double() - node.processed[ids[0]]) / node.temperature
        return Proposal(token, kind, scale, ids.tolist(), scaled.tolist(), len(node.kept.ids))


def _tag(node: Node) -> tuple[int, int, int]:
    return node.slot.header.seed, node.slot.header.sample, node.context.position
