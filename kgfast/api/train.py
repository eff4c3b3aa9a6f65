"""`train`: from triples to a saved and tested link predictor."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from kgfast.data.loading import load_dataset
from kgfast.data.readers.options import ReadOptions
from kgfast.data.statistics import compute_statistics, warn_about_leaks
from kgfast.distributed import init_process_group
from kgfast.errors import KgfastError, check_count
from kgfast.inference.artifacts.link_predictor import ModelSource, load_model
from kgfast.models import Predictor, get_model_spec
from kgfast.runtime import is_auto_device, resolve_device, use_threads, validate_seed
from kgfast.signals import handle_interrupts
from kgfast.storage.artifacts import StrPath
from kgfast.training.checkpoint import Checkpoint
from kgfast.training.ensemble_trainer import resolve_pretrained
from kgfast.training.graph_preparation import prepare_data
from kgfast.training.output import OutputDirectory
from kgfast.training.pipeline import TrainResult, run_pipeline
from kgfast.training.recipes import read_recipe_model, resolve_settings
from kgfast.training.trainer import RunOptions
from kgfast.training.warm_start import get_warm_start_config


@handle_interrupts()
def train(
    data: Any,
    model: str | type[Predictor] | None = None,
    *,
    recipe: str | os.PathLike[str] = "default",
    settings: Mapping[str, Any] | None = None,
    candidates: Any = None,
    types: Any = None,
    weighted: bool | None = None,
    negatives: Any = None,
    descriptions: Any = None,
    word_vectors: str | os.PathLike[str] | None = None,
    vectors: ModelSource | None = None,
    start: ModelSource | None = None,
    freeze: bool = False,
    refit: bool | None = None,
    checkpoint: StrPath | None = None,
    resume: bool = False,
    stop_after: int | None = None,
    out: StrPath | bool | None = None,
    overwrite: bool = False,
    names: Any = None,
    read: ReadOptions | None = None,
    seed: int = 0,
    threads: int | None = None,
    device: str | torch.device = "cpu",
    progress: bool = True,
    **changes: Any,
) -> TrainResult:
    """Trains a link predictor, calibrates it, ranks the test triples, refits it and saves it.

    Args:
        data, names, read, weighted: as `load_graph` takes them.
        model: a name, or your own subclass of `kgfast.models.QueryModel` or `GradientModel`. By
            default "ssme".
        recipe: the name of a set of hyperparameters, or a TOML file such as `tune` writes.
        settings: overrides of the recipe. Keywords, such as `epochs=10`, do the same.
        candidates: "types", "seen", or a table of relation, side and candidate.
        types: a table of entity and type. Without `candidates`, it implies "types".
        negatives: false triples to calibrate on; by default valid_negatives beside the data.
        descriptions: for text-transe and the blend, as `classify` takes them.
        word_vectors: a word2vec or GloVe file that initializes text-transe's word embeddings.
        vectors: for the blend, a model already trained on these triples, in place of a new ComplEx.
        start: a model whose kind, settings and weights a warm start takes.
        freeze: whether the weights taken from `start` stay constant.
        refit: whether training continues on the held-out triples once they have been measured. By
            default it does on the splits that kgfast made, and not on those that `data` supplies.
        checkpoint: a directory for the state after each epoch.
        resume: whether to continue from the state in `checkpoint`, if there is one.
        stop_after: the last epoch to run, without changing the learning rate schedule.
        out: a directory; True for a new numbered one under runs/; None to save nothing.
        overwrite: whether a model in `out` may be replaced.
        seed: decides the split, the initial weights and the batches.
        threads: the number of CPU threads; by default torch's.
        device: "cpu", "cuda", "cuda:N", or "auto" for a GPU where one fits and is worth starting.
        progress: whether to show progress on standard error.

    Returns:
        The `model`, its `test` metrics, the `seconds` of each stage, and the directory `out`.
    """
    selects_device, device = is_auto_device(device), resolve_device(device)
    if freeze and start is None:
        raise KgfastError("`freeze` needs a model to `start` from.")
    if resume and checkpoint is None:
        raise KgfastError("`resume` needs a `checkpoint` directory.")
    check_count("stop_after", 1 if stop_after is None else stop_after)
    start = None if start is None else load_model(start, None)
    default_model = "ssme" if start is None else type(start.network)
    spec = get_model_spec(model or read_recipe_model(recipe) or default_model)
    if start is not None and spec != get_model_spec(default_model):
        raise KgfastError(f"The model to start from is a {start.kind}. Leave out `model`.")
    if vectors is not None and (start or "pretrained_member" not in spec.capabilities):
        raise KgfastError("`vectors` is for a new blend.")
    state = None if checkpoint is None else Checkpoint(checkpoint, resume)
    output = OutputDirectory(out, overwrite, state.run_id if state else None)
    if checkpoint is not None and output.contains_path(checkpoint):
        raise KgfastError("`checkpoint` needs a directory of its own, outside `out`.")
    seed, overrides = validate_seed(seed), {**(settings or {}), **changes}
    with init_process_group(device) as (group, device), use_threads(threads):
        options = RunOptions(
            seed=seed,
            device=device,
            progress=progress and group.rank == 0,
            group=group,
            checkpoint=state,
            stop_after=stop_after,
            start=start,
            freeze=freeze,
            selects_device=selects_device,
            word_vectors=word_vectors,
        )
        side_sources = {"types": types, "descriptions": descriptions, "valid_negatives": negatives}
        prepared = prepare_data(
            load_dataset(data, read, weighted, names=names, **side_sources),
            candidates,
            refit,
            options,
        )
        graph = prepared.dataset.graph
        recipes = (
            {"default": get_warm_start_config(start)}
            if start
            else spec.model_class.get_recipes(compute_statistics(graph))
        )
        config = resolve_settings(recipes, recipe, overrides)
        warn_about_leaks(graph)
        if vectors is not None:
            config, member = resolve_pretrained(
                load_model(vectors, device), graph, config, overrides
            )
            options = replace(options, pretrained=member)
        return run_pipeline(spec, config, prepared, Path(recipe).name, options, output)
