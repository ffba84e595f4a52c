"""How many tokens one forward pass may hold."""

_MAX_SCORED = 2048  # tokens, each of which costs a whole row of logits


class TokenBudget:
    """Counts a batch as the model sees it, with every row padded to the longest."""

    def __init__(self, max_num_tokens: int) -> None:
        self._max_num_tokens = max_num_tokens
        self._rows = self._longest = self._scored_prompts = self._scored_tokens = 0

    def add(self, rows: int, length: int, *, scored: bool = False) -> None:
        """`scored` says that this pass gives logits for each of the `length` positions."""
        self._rows += rows
        self._longest = max(self._longest, length)
        if scored:
            self._scored_prompts += 1
            self._scored_tokens += length

    @property
    def exceeded(self) -> bool:
        too_many_logits = self._scored_prompts > 1 and self._scored_tokens > _MAX_SCORED
        return too_many_logits or self._rows * self._longest > self._max_num_tokens
