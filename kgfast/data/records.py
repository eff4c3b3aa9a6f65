"""Results as rows."""

from typing import Any


def create_records(columns: dict[str, list[Any]]) -> list[dict[str, Any]]:
    """Converts a dictionary of equally long columns to one dictionary per row."""
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
