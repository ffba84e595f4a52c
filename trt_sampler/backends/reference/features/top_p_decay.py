"""The value of top-p at a position. It keeps all tokens itself."""

from trt_sampler.backends.reference.context import Candidates, Context
from trt_sampler.features import NAMED


def keep(candidates: Candidates, context: Context) -> Candidates:
    return candidates


def current(context: Context) -> float:
    header = context.header
    if not context.flags & NAMED["top_p_decay"].flag:
        return header.top_p
    resets = set(context.slot.items(header.reset_ids, header.num_reset_ids).tolist())
    latest_first = context.history[header.prompt_length :][::-1]
    steps = next((at for at, token in enumerate(latest_first) if token in resets), len(latest_first))
    return max(header.top_p * header.top_p_decay**steps, header.top_p_min)
