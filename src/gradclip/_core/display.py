"""Text for people: lists in words, and users' text made safe to show."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """`text` with each control character spelt out, so that it cannot steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def counted_out(noun: str, numbers: Sequence[int], most: int) -> str:
    """As in "step 3", "steps 3 and 5", or "steps 3, 5 and 7 more"."""
    words = [str(x) for x in numbers[:most]]
    words += [f"{len(numbers) - most:,} more"] * (len(numbers) > most)
    *first, last = words
    return f"{noun}s {', '.join(first)} and {last}" if first else f"{noun} {last}"
