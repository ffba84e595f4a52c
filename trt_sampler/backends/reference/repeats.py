"""Where the end of a sequence has occurred before."""


def repeat_lengths(tokens: list[int]) -> list[int]:
    """For each position, how many of the tokens before it equal those before the end. It takes linear time."""
    backwards, size = tokens[::-1], len(tokens)
    lengths, start, end = [0] * (size + 1), 0, 0  # backwards[start:end] is the match that reaches furthest
    for distance in range(1, size):
        length = min(lengths[distance - start], end - distance) if distance < end else 0
        while distance + length < size and backwards[length] == backwards[distance + length]:
            length += 1
        lengths[distance] = length
        if distance + length > end:
            start, end = distance, distance + length
    return lengths[:0:-1]
