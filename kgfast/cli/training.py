"""The commands that train link predictors, and `split`."""

import logging
import os
from typing import Annotated, Any

from typer import Argument, Exit, Option

from kgfast.cli import options, output

_RESUME_PANEL = "Checkpoints and warm start"
_TRAINING_GROUPS = (
    options.parse_output_options,
    options.parse_hyperparameter_options,
    options.parse_graph_options,
    options.parse_file_options,
    options.parse_auto_compute_options,
)
# The registry imports torch, which --help must not wait for, so this gives examples only.
ModelName = Annotated[
    str | None,
    Option(
        help="ssme (the default), or another such as complex, distmult, conve, transe, rotate, "
        "text-transe, pra or blend. An unknown name lists them all."
    ),
]
Candidates = Annotated[
    str | None, Option(help="Each relation's valid answers: by types, as seen, or in a file.")
]
Freeze = Annotated[
    bool,
    Option("--freeze", help="Train only new names' embeddings.", rich_help_panel=_RESUME_PANEL),
]
Refit = Annotated[
    bool | None,
    Option(
        "--refit/--no-refit",
        help="After the test, learn the held-out triples too. By default this is done where "
        "kgfast made the split. Splits that come as files are trained on only with --refit.",
    ),
]


def _print_training_result(result: Any, as_json: bool) -> None:
    if os.environ.get("RANK", "0") == "0":
        output.print_result(result.report(), as_json, output.print_link_metrics)
    if result.interrupted:
        logging.getLogger("kgfast").warning("Interrupted. `kgfast evaluate` tests the saved model.")
        raise Exit(130)


@options.add_option_groups(*_TRAINING_GROUPS)
def train(
    data: options.Data,
    model: ModelName = None,
    candidates: Candidates = None,
    types: options.Types = None,
    negatives: options.Negatives = None,
    refit: Refit = None,
    vectors: Annotated[str | None, Option(help="For a blend: a trained model to reuse.")] = None,
    checkpoint: Annotated[
        str | None,
        Option(help="A directory for each epoch's state.", rich_help_panel=_RESUME_PANEL),
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Resume from the checkpoint.", rich_help_panel=_RESUME_PANEL)
    ] = False,
    stop_after: Annotated[
        int | None, Option(help="Stop after this epoch.", rich_help_panel=_RESUME_PANEL)
    ] = None,
    start: Annotated[
        str | None,
        Option(help="Warm start from this model, by name.", rich_help_panel=_RESUME_PANEL),
    ] = None,
    freeze: Freeze = False,
    descriptions: options.Descriptions = None,
    word_vectors: Annotated[
        str | None, Option(help="A word2vec or GloVe file.", rich_help_panel=options.TEXT_PANEL)
    ] = None,
    as_json: options.Json = False,
    **shared: Any,
) -> None:
    """Train a link predictor, test it, and save it."""
    from kgfast.api.train import train

    result = train(
        data,
        model,
        candidates=candidates,
        types=types,
        negatives=negatives,
        descriptions=descriptions,
        word_vectors=word_vectors,
        vectors=vectors,
        start=start,
        freeze=freeze,
        refit=refit,
        checkpoint=checkpoint,
        resume=resume,
        stop_after=stop_after,
        **shared,
    )
    _print_training_result(result, as_json)


@options.add_option_groups(*_TRAINING_GROUPS, exclude=("recipe", "dim"))
def update(
    model: options.ModelDirectory,
    facts: Annotated[list[str], Argument(help="One or more files of new triples.")],
    freeze: Freeze = False,
    refit: Refit = None,
    types: options.Types = None,
    descriptions: options.Descriptions = None,
    as_json: options.Json = False,
    **shared: Any,
) -> None:
    """Add triples to a model, and continue training from its weights."""
    from kgfast.api.update import update

    result = update(
        model, facts, freeze=freeze, refit=refit, types=types, descriptions=descriptions, **shared
    )
    _print_training_result(result, as_json)


@options.add_option_groups(
    options.parse_hyperparameter_options,
    options.parse_graph_options,
    options.parse_file_options,
    options.parse_auto_compute_options,
    exclude=("epochs", "dim", "lr", "names"),
)
def tune(
    data: options.Data,
    model: ModelName = None,
    minutes: Annotated[float, Option(help="The time limit of the search.")] = 10,
    trials: Annotated[int | None, Option(help="The maximum number of trials.")] = None,
    out: Annotated[str, Option(help="A recipe, for train's --recipe.")] = "recipe.toml",
    overwrite: options.Overwrite = False,
    candidates: Candidates = None,
    types: options.Types = None,
    descriptions: options.Descriptions = None,
    as_json: options.Json = False,
    **shared: Any,
) -> None:
    """Search for hyperparameters on the validation triples, and write them as a recipe."""
    from kgfast.api.tune import tune

    report = tune(
        data,
        model,
        minutes=minutes,
        trials=trials,
        out=out,
        overwrite=overwrite,
        candidates=candidates,
        types=types,
        descriptions=descriptions,
        **shared,
    )
    summary = report["settings"] | {"valid MRR": report["valid_mrr"], "recipe": out}
    output.print_result(report if as_json else summary, as_json, output.print_fields)


@options.add_option_groups(
    options.parse_graph_options,
    options.parse_file_options,
    options.parse_compute_options,
    exclude=("names", "threads", "device"),
)
def split(
    data: options.Data,
    out: Annotated[str, Option(help="A directory for the train, valid and test files.")],
    relation: Annotated[list[str] | None, Option(help="Hold out only this relation.")] = None,
    times: options.Times = None,
    valid: Annotated[float, Option(help="The fraction to validate on.")] = 0.1,
    test: Annotated[float, Option(help="The fraction to test on.")] = 0.1,
    as_json: options.Json = False,
    **shared: Any,
) -> None:
    """Split triples by pairs of entities, or by time with --times or --time-column."""
    from kgfast.api.split import split

    graph = split(data, out, relation=relation or (), times=times, valid=valid, test=test, **shared)
    sizes = {name: len(triples) for name, triples in graph.splits.items()}
    output.print_result(sizes, as_json, output.print_fields)
