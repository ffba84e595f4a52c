"""Output token i is entry i of a list, while that lasts."""

from trt_sampler.backends.reference.context import Context


def force(context: Context) -> int | None:
    header = context.header
    index = context.position - header.prompt_length
    return int(context.slot.items(header.forced_ids, index + 1)[index]) if 0 <= index < header.num_forced else None
