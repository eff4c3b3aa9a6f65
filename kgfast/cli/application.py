"""The typer application with every command, and the commands `inspect` and `info`."""

from typing import Annotated, Any

import typer

from kgfast.cli import (
    link_prediction,
    node_classification,
    node_embedding,
    options,
    output,
    retrieval,
    training,
)

app = typer.Typer(
    help="Link prediction, node classification, embeddings and PageRank on knowledge graphs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        import importlib.metadata

        print(importlib.metadata.version("kgfast"))
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """`--version` acts in its callback."""


@options.add_option_groups(
    options.parse_graph_options, options.parse_file_options, exclude=("names",)
)
def inspect(
    data: options.Data,
    per_relation: options.PerRelation = False,
    as_json: options.Json = False,
    **shared: Any,
) -> None:
    """Count a data set's entities, relations and triples, and report leaks between its splits."""
    from kgfast.api.inspect import inspect

    output.print_result(inspect(data, **shared), as_json, output.print_inspection, per_relation)


def info(as_json: options.Json = False) -> None:
    """Show versions, and which kernels this machine runs."""
    from kgfast.api.info import info

    output.print_result(info(), as_json, output.print_fields)


_COMMANDS_BY_PANEL: dict[str | None, list[options.Command]] = {
    "Training link predictors": [training.train, training.update, training.tune, training.split],
    "Using link predictors": [
        link_prediction.predict,
        link_prediction.explain,
        link_prediction.evaluate,
        link_prediction.report,
        link_prediction.relations,
        link_prediction.words,
    ],
    "Node classification": [node_classification.classify, node_classification.classes],
    "Node embeddings and related entities": [
        node_embedding.embed,
        node_embedding.nearest,
        node_embedding.export,
        node_embedding.rwr,
        retrieval.retrieve,
    ],
    None: [inspect, info],
}
for panel, commands in _COMMANDS_BY_PANEL.items():
    for command in commands:
        app.command(rich_help_panel=panel)(command)
