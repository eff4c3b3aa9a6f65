"""The exception for invalid user input."""

import difflib
from collections.abc import Iterable


class KgfastError(ValueError):
    """Invalid input, described in one message. The command prints it without a traceback."""


def create_choice_error(kind: str, name: str, choices: Iterable[str]) -> KgfastError:
    """Returns the error for a `name` that is not in `choices`, with the closest choice."""
    choices = list(choices)
    matches = difflib.get_close_matches(name, choices, n=1)
    hint = f" Did you mean {matches[0]!r}?" if matches else ""
    return KgfastError(f"Unknown {kind} {name!r}.{hint} Choices: {', '.join(choices)}.")


def check_count(name: str, count: int) -> None:
    """Raises `KgfastError` unless `count`, the argument called `name`, is at least 1."""
    if count < 1:
        raise KgfastError(f"`{name}` must be at least 1, not {count}.")
