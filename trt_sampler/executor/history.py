"""`Request.row_prefixes` for a loop with no step in flight, kept up to date from the new tokens alone."""

from array import array

from trt_sampler.request import Request


class History:
    """Its arrays are the model's to read, and hold only until the next call.

    longest: the length of the longest row that it last gave.
    """

    def __init__(self, request: Request) -> None:
        self._state, self._request = request.internals, request
        self.longest = self._prompt_length = len(self._state.prompt)
        self._paths = [array("i", self._state.prompt_ids) for _ in range(request.params.num_slots)]

    def row_prefixes(self) -> list["array[int]"]:
        prefixes = self._catch_up()
        self.longest = len(prefixes[-1])
        return prefixes

    def _catch_up(self) -> list["array[int]"]:
        state = self._state
        if state.beams is not None:
            for step in state.beams.steps[len(self._paths[0]) - self._prompt_length :]:
                pairs = zip(step.parents.clip(min=0).tolist(), step.tokens.tolist(), strict=True)
                self._paths = [self._paths[parent] + array("i", [token]) for parent, token in pairs]
            return self._paths[: self._request.num_rows]
        prefixes = [self._paths[sample.index] for sample in state.live]
        for prefix, sample in zip(prefixes, state.live, strict=True):
            prefix.extend(sample.tokens_from(len(prefix) - self._prompt_length))
        return prefixes + [prefixes[0] + array("i", path) for path in state.draft_paths()]
