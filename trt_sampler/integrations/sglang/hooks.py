"""Hooks that cannot fail quietly. SGLang's own registry only logs one that it could not apply."""

import functools
from collections.abc import Callable
from typing import Any


def wrap(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """Has `hook(original, ...)` called in place of a member. It replaces an earlier hook of ours."""
    member = getattr(owner, name)
    original = getattr(member, "unhooked", member)

    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    hooked.unhooked = original  # type: ignore[attr-defined]
    setattr(owner, name, hooked)
