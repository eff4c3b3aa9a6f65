"""`tune`: hyperparameter search by validation MRR, which writes a recipe."""

import json
import os
import time
from collections.abc import Mapping
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from kgfast.data.loading import load_dataset
from kgfast.data.readers.options import ReadOptions
from kgfast.data.splits.holdout import drop_trained_triples, hold_out_triples
from kgfast.data.statistics import compute_statistics
from kgfast.errors import KgfastError
from kgfast.models import get_model_spec
from kgfast.runtime import is_auto_device, resolve_device, use_threads, validate_seed
from kgfast.signals import handle_interrupts
from kgfast.storage.atomic import check_output_file, write_file
from kgfast.training.graph_preparation import attach_candidates, create_context
from kgfast.training.recipes import read_recipe_model, resolve_settings
from kgfast.training.trainer import RunOptions


@handle_interrupts()
def tune(
    data: Any,
    model: str | None = None,
    *,
    minutes: float = 10,
    trials: int | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    recipe: str | os.PathLike[str] = "default",
    settings: Mapping[str, Any] | None = None,
    candidates: Any = None,
    types: Any = None,
    weighted: bool | None = None,
    descriptions: Any = None,
    read: ReadOptions | None = None,
    seed: int = 0,
    threads: int | None = None,
    device: str | torch.device = "cpu",
    **changes: Any,
) -> dict[str, Any]:
    """Searches hyperparameters around a recipe. No test triple is ranked.

    Arguments that are not listed here are those of `train`.

    Args:
        minutes: the time limit of the whole search.
        trials: the maximum number of trials. The first is the recipe itself.
        out: a TOML file for the best settings, which `train` takes as its `recipe`.
        settings: overrides of the recipe, which the search keeps fixed. Keywords do the same.

    Returns:
        The best "settings" and their "valid_mrr", and those of all "trials".
    """
    if find_spec("optuna") is None:
        raise KgfastError("tune needs an extra. In the kgfast clone, run: pip install '.[tune]'")
    from kgfast.training.search import search_hyperparameters

    if not minutes > 0 or (trials is not None and trials < 1):
        raise KgfastError("`minutes` and `trials` must be above 0.")
    spec = get_model_spec(model or read_recipe_model(recipe) or "ssme")
    if not spec.search_space:
        raise KgfastError(
            f"{spec.name} has no setting to search. If it is an ensemble, tune its members."
        )
    if path := None if out is None else Path(out).expanduser():
        check_output_file(path, overwrite)
    options = RunOptions(
        seed=validate_seed(seed),
        device=resolve_device(device),
        progress=False,
        deadline=time.monotonic() + 60 * minutes,
        selects_device=is_auto_device(device),
    )
    dataset = load_dataset(
        data, read, weighted, names=False, types=types, descriptions=descriptions
    )
    dataset = replace(dataset, graph=hold_out_triples(drop_trained_triples(dataset.graph), seed))
    dataset = replace(dataset, graph=attach_candidates(dataset, candidates))
    fixed = {**(settings or {}), **changes}
    recipes = spec.model_class.get_recipes(compute_statistics(dataset.graph))
    config = resolve_settings(recipes, recipe, fixed)
    context = create_context(spec, config, dataset, options)
    space = {name: x for name, x in spec.get_search_space(config).items() if name not in fixed}
    with use_threads(threads):
        results = search_hyperparameters(spec, config, space, context, trials, options)
    best = max(results, key=lambda trial: trial["valid_mrr"])
    overrides = {
        name: value
        for name, value in asdict(config.apply_overrides(best["settings"])).items()
        if value != getattr(recipes["default"], name) or name in (*space, *fixed)
    }
    if path:
        text = f"# Validation MRR {best['valid_mrr']:.4f}, best of {len(results)}.\n" + "".join(
            f"{key} = {json.dumps(x)}\n" for key, x in ({"model": spec.name} | overrides).items()
        )
        write_file(path, lambda target: target.write_text(text), overwrite)
    return {"valid_mrr": best["valid_mrr"], "settings": overrides, "trials": results}
