"""Settings from a recipe's name or file, with the user's overrides."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from kgfast.config import BaseSettings
from kgfast.errors import KgfastError, create_choice_error

SettingsT = TypeVar("SettingsT", bound=BaseSettings)


def resolve_settings(
    recipes: Mapping[str, SettingsT], recipe: str | os.PathLike[str], overrides: dict[str, Any]
) -> SettingsT:
    """Returns the settings of `recipe`, with `overrides` applied last.

    Args:
        recipes: a model's settings, by recipe name.
        recipe: one of those names, or a TOML file of overrides. Those apply to the recipe that the
            file's `recipe` key names, or to "default".
    """
    name = str(recipe)
    if name not in recipes and (file_overrides := _read_recipe_file(recipe)) is not None:
        name, _ = str(file_overrides.pop("recipe", "default")), file_overrides.pop("model", None)
        overrides = file_overrides | overrides
    if name not in recipes:
        raise create_choice_error("recipe", name, recipes)
    return recipes[name].apply_overrides(overrides)


def read_recipe_model(recipe: str | os.PathLike[str]) -> str | None:
    """Returns the `model` key of a recipe file; None without one, or for a recipe's name."""
    name = (_read_recipe_file(recipe) or {}).get("model") if Path(recipe).suffix else None
    return None if name is None else str(name)


def _read_recipe_file(recipe: str | os.PathLike[str]) -> dict[str, Any] | None:
    path = Path(recipe).expanduser()
    if not (path.is_file() or path.suffix):
        return None
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise KgfastError(f"Cannot read the recipe {path}: {error}") from error
