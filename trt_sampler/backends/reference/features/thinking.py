"""Forces the end of a thinking block whose budget is spent, or which loops."""

from trt_sampler.backends.reference.context import Context
from trt_sampler.backends.reference.slot import ends_with


def force(context: Context) -> int | None:
    slot, history, header = context.slot, context.history, context.header
    opened = slot.thinking_since(history)
    if opened is None:
        return None
    closing = slot.items(header.closing_ids, header.num_closing_ids).tolist()
    done = next(count for count in reversed(range(len(closing))) if ends_with(history, closing[:count], 0))
    # The tokens that were forced after a loop have broken it, so it may lie before any of them.
    ends = range(max(len(history) - done, opened), len(history) + 1)
    is_due = len(history) - opened >= header.thinking_budget or any(slot.loops(history[:end]) for end in ends)
    return closing[done] if is_due else None
