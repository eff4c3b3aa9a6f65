"""Formats results as text. The command imports this before it imports torch."""

from typing import Any


def format_triple(row: dict[str, Any]) -> str:
    """Formats a result row as "head --relation--> tail", with display names where it has them."""
    head, relation, tail = (
        row.get(f"{part}_name") or row[part] for part in ("head", "relation", "tail")
    )
    return f"{head} --{relation}--> {tail}"
