"""The commands that use a trained link predictor."""

from typing import Annotated, Any

from typer import Argument, Exit, Option

from kgfast.cli import options, output

# 1 is an error with no result, and 2 a usage error.
SKIPPED_QUERIES_STATUS = 3
_ENTITY_HELP, _RELATION_HELP = "An entity's id or display name.", "A relation's id or display name."
_OtherGraph = Annotated[
    list[str] | None,
    Option(help="Another graph for nbfnet or pra to read. Its entities may be new."),
]


@options.add_option_groups(options.parse_file_options, options.parse_inference_options)
def evaluate(
    model: options.ModelDirectory,
    data: Annotated[
        list[str] | None, Argument(help="By default, the model's own test set.")
    ] = None,
    graph: _OtherGraph = None,
    raw: Annotated[bool, Option("--raw", help="Do not filter out other known answers.")] = False,
    calibration: Annotated[bool, Option("--calibration", help="Check the probabilities.")] = False,
    negatives: options.Negatives = None,
    per_relation: options.PerRelation = False,
    as_json: options.Json = False,
    **shared: Any,
) -> None:
    """Rank held-out triples with a saved model."""
    from kgfast.api.evaluate import evaluate

    result = evaluate(
        model,
        data or None,
        graph=graph or None,
        raw=raw,
        calibration=calibration,
        negatives=negatives,
        **shared,
    )
    output.print_result(vars(result), as_json, output.print_link_metrics, per_relation)


@options.add_option_groups(options.parse_file_options, options.parse_inference_options)
def predict(
    model: options.ModelDirectory,
    head: Annotated[str | None, Option(help=_ENTITY_HELP)] = None,
    relation: Annotated[str | None, Option(help=_RELATION_HELP)] = None,
    tail: Annotated[str | None, Option(help=_ENTITY_HELP)] = None,
    queries: Annotated[str | None, Option(help="A file of triples with ? for open parts.")] = None,
    side: Annotated[
        str | None, Option(help="With a relation alone: what to rank, head or tail.")
    ] = None,
    missing: Annotated[
        bool, Option("--missing", help="With --side: only entities that have no value yet.")
    ] = False,
    head_text: Annotated[str | None, Option(help="A new head's description.")] = None,
    tail_text: Annotated[str | None, Option(help="A new tail's description.")] = None,
    graph: _OtherGraph = None,
    top: Annotated[int, Option(help="Answers per query.")] = 10,
    include_known: Annotated[
        bool, Option("--include-known", help="List known triples too.")
    ] = False,
    reasons: Annotated[bool, Option("--reasons", help="Add each strongest path.")] = False,
    base_rate: Annotated[float | None, Option(help="The assumed fraction of true triples.")] = None,
    out: Annotated[str | None, Option(help="A .tsv, .csv or .parquet file.")] = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
    **shared: Any,
) -> None:
    """Given two parts of a triple, rank the third. Given all three, score the triple."""
    from kgfast.api.predict import predict

    rows = predict(
        model,
        head=head,
        relation=relation,
        tail=tail,
        queries=queries,
        head_text=head_text,
        tail_text=tail_text,
        side=side,
        missing=missing,
        graph=graph or None,
        top=top,
        reasons=reasons,
        base_rate=base_rate,
        out=out,
        overwrite=overwrite,
        include_known=include_known,
        **shared,
    )
    if out is None:
        output.print_result(rows, as_json, output.print_rows)
    if rows.skipped:
        raise Exit(SKIPPED_QUERIES_STATUS)


@options.add_option_groups(options.parse_file_options, options.parse_inference_options)
def explain(
    model: options.ModelDirectory,
    head: Annotated[str, Argument(help=_ENTITY_HELP)],
    relation: Annotated[str, Argument(help=_RELATION_HELP)],
    tail: Annotated[str, Argument(help=_ENTITY_HELP)],
    side: Annotated[str | None, Option(help="Only this side: tail or head.")] = None,
    top: Annotated[int, Option(help="Paths per side.")] = 5,
    graph: _OtherGraph = None,
    as_json: options.Json = False,
    **shared: Any,
) -> None:
    """Show the paths of known triples that support a prediction."""
    from kgfast.api.explain import explain

    result = explain(model, head, relation, tail, side=side, top=top, graph=graph or None, **shared)
    output.print_result(result, as_json, output.print_explanation)


@options.add_option_groups(options.parse_inference_options, exclude=("seed",))
def report(
    model: options.ModelDirectory,
    out: Annotated[str, Option(help="The page to write.")] = "report.html",
    relation: Annotated[str | None, Option(help="The relation of the sample predictions.")] = None,
    side: Annotated[str, Option(help="What they rank: head or tail.")] = "tail",
    overwrite: options.Overwrite = False,
    **shared: Any,
) -> None:
    """Write one HTML page about a model: accuracy, calibration, predictions and explanations."""
    from kgfast.api.report import report

    print(report(model, out, relation=relation, side=side, overwrite=overwrite, **shared))


def relations(
    model: options.ModelDirectory,
    compare: Annotated[str | None, Option(help="Another model, to measure overlap with.")] = None,
    pairs: Annotated[list[int] | None, Option(help="How many similar pairs to compare.")] = None,
    per_relation: options.PerRelation = False,
    as_json: options.Json = False,
) -> None:
    """Find symmetric relations and converse pairs, or compare two models."""
    from kgfast.api.relations import DEFAULT_PAIR_COUNTS, relations
    from kgfast.inference.artifacts.link_predictor import load

    loaded = load(model)
    ids, display = loaded.graph.relations.ids, loaded.graph.relations.display
    names = {} if display is None else dict(zip(ids.to_pylist(), display.to_pylist(), strict=True))
    result = relations(loaded, compare, pairs=pairs or DEFAULT_PAIR_COUNTS)
    output.print_result(result, as_json, output.print_relation_analysis, per_relation, names)


def words(
    model: options.ModelDirectory,
    relation: Annotated[str, Argument(help=_RELATION_HELP)],
    top: Annotated[int, Option(help="The number of words.")] = 10,
    as_json: options.Json = False,
) -> None:
    """Show the words that matter most to a relation in a text-transe model."""
    from kgfast.api.words import words

    output.print_result(words(model, relation, top=top), as_json, output.print_rows)
