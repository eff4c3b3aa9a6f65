"""The commands of node classification."""

import logging
from typing import Annotated, Any

from typer import Argument, Option

from kgfast.cli import options, output

_PREVIEW_ROW_COUNT = 10


def _parse_text_options(
    descriptions: options.Descriptions = None,
    text_model: Annotated[
        str | None,
        Option(
            help="A sentence-transformers model, not TF-IDF.", rich_help_panel=options.TEXT_PANEL
        ),
    ] = None,
    text_vectors: Annotated[
        str | None,
        Option(help="Your own features, as .npz or .parquet.", rich_help_panel=options.TEXT_PANEL),
    ] = None,
) -> options.Keywords:
    return {"descriptions": descriptions, "text_model": text_model, "text_vectors": text_vectors}


@options.add_option_groups(
    options.parse_output_options,
    options.parse_hyperparameter_options,
    _parse_text_options,
    options.parse_graph_options,
    options.parse_file_options,
    options.parse_compute_options,
)
def classify(
    graph: options.Graph,
    labels: Annotated[str | None, Option(help="A file of entities and their labels.")] = None,
    test: Annotated[str | None, Option(help="Test labels. By default, a fifth of them.")] = None,
    label_column: Annotated[
        str | None, Option(help="Title or number. By default, the last.")
    ] = None,
    label_relation: Annotated[str | None, Option(help="Take labels from this relation.")] = None,
    drop: Annotated[list[str] | None, Option(help="Remove this relation.")] = None,
    model: Annotated[str, Option(help="auto, drgcn, rgcn, rgat, wl, rwr or rdf2vec.")] = "drgcn",
    runs: Annotated[int, Option(help="Seeds to test, for a mean and standard deviation.")] = 1,
    predictions: Annotated[str | None, Option(help="A .csv, .tsv or .parquet to write.")] = None,
    as_json: options.Json = False,
    **shared: Any,
) -> None:
    """Learn classes from a few labelled entities, and predict them for the rest."""
    from kgfast.api.classes import classes
    from kgfast.api.classify import classify
    from kgfast.storage.atomic import check_output_table

    if predictions:
        check_output_table(predictions, shared["overwrite"])
    result = classify(
        graph,
        model,
        labels=labels,
        test=test,
        label_column=label_column,
        label_relation=label_relation,
        drop=drop or (),
        runs=runs,
        **shared,
    )
    table = classes(result.model, out=predictions, overwrite=shared["overwrite"])
    report = result.report() | {
        "giveaways": result.model.training["giveaways"],
        "unlabelled": len(table),
        "predictions": table[:_PREVIEW_ROW_COUNT].to_pylist(),
    }
    output.print_result(report, as_json, output.print_classification)
    if len(table) > _PREVIEW_ROW_COUNT and not predictions:
        logging.getLogger("kgfast").info("`kgfast classes %s` lists all of them.", result.out)


@options.add_option_groups(
    _parse_text_options, options.parse_file_options, options.parse_inference_options
)
def classes(
    model: Annotated[str, Argument(help="A directory that `classify` saved.")],
    entities: Annotated[list[str] | None, Argument(help="By default, the unlabelled.")] = None,
    graph: Annotated[list[str] | None, Option(help="A newer graph. Repeat for more files.")] = None,
    out: Annotated[str | None, Option(help="A .csv, .tsv or .parquet to write.")] = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
    **shared: Any,
) -> None:
    """List entities' classes and probabilities from a saved classifier."""
    from kgfast.api.classes import classes

    table = classes(
        model, entities or None, graph=graph or None, out=out, overwrite=overwrite, **shared
    )
    if out and not as_json:
        print(f"Wrote {len(table):,} rows to {output.escape_control_characters(out)}")
    else:
        output.print_result(table.to_pylist(), as_json, output.print_class_predictions)
