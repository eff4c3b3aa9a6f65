"""The `retrieve` command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from kgfast.cli import options, output
from kgfast.errors import KgfastError

_TRAINING, _QUERY = "Training", "Query"


@options.add_option_groups(
    options.parse_output_options,
    options.parse_hyperparameter_options,
    options.parse_graph_options,
    options.parse_file_options,
    options.parse_compute_options,
    exclude=("epochs", "dim", "lr", "weighted", "device"),
)
def retrieve(
    sources: Annotated[
        list[str], Argument(help="Triples to train on, or a model that this command saved.")
    ],
    entities: Annotated[
        list[str] | None,
        Option("--from", metavar="NAME ...", help="A query's entities.", rich_help_panel=_QUERY),
    ] = None,
    before: Annotated[
        str | None, Option(help="Walk only triples older than this.", rich_help_panel=_QUERY)
    ] = None,
    top: Annotated[int, Option(help="The number of answers.", rich_help_panel=_QUERY)] = 10,
    type: Annotated[str | None, Option(help="Of the answers. By default, the examples'.")] = None,
    examples: Annotated[
        str | None, Option(help="A file of query, role and value.", rich_help_panel=_TRAINING)
    ] = None,
    test: Annotated[
        str | None, Option(help="Test examples. By default, a fifth.", rich_help_panel=_TRAINING)
    ] = None,
    answers: Annotated[
        str | None,
        Option(help="Or a relation, whose heads query its tails.", rich_help_panel=_TRAINING),
    ] = None,
    given: Annotated[
        list[str] | None,
        Option(help="A relation whose tails represent the head.", rich_help_panel=_TRAINING),
    ] = None,
    path: Annotated[
        list[str] | None, Option(help="A path of your own: a,b^-1,c.", rich_help_panel=_TRAINING)
    ] = None,
    types: options.Types = None,
    times: options.Times = None,
    model: Annotated[str, Option(help="pra, trained-rwr or rwr.")] = "pra",
    as_json: options.Json = False,
    device: Annotated[str, Option(hidden=True)] = "cpu",
    **shared: Any,
) -> None:
    """Learn from examples to retrieve entities for a set of entities, or query such a model."""
    from kgfast.api.retrieve import retrieve
    from kgfast.inference.artifacts.retriever import load_retriever
    from kgfast.runtime import use_threads
    from kgfast.storage.atomic import MANIFEST_NAME

    if device != "cpu":
        raise KgfastError("Paths are walked on the CPU. Leave out --device.")
    sources, more_entities = options.split_paths_from_names(sources, bool(entities))
    source, entities = sources[0], (entities or []) + more_entities
    query: options.Keywords = {"type": type, "before": before, "top": top}
    training: options.Keywords = {
        "examples": examples,
        "test": test,
        "answers": answers,
        "given": given or (),
        "path": path or (),
        "types": types,
        "times": times,
    }
    if Path(source, MANIFEST_NAME).expanduser().exists():
        if any([sources[1:], shared["settings"], *training.values()]) or shared["out"] is not True:
            raise KgfastError(f"{source} is a trained model. It takes --from, --type and --before.")
        with use_threads(shared["threads"]):
            rows = load_retriever(source).answer(entities, **query)
        return output.print_result(rows, as_json, output.print_rows)
    result = retrieve(sources, model, type=type, **training, **shared)
    report = result.report()
    if len(result.model.rankers) == 1:
        report["paths"] = result.model.paths(top=5)
    if entities:
        report["answers"] = result.model.answer(entities, **query)
    output.print_result(report, as_json, output.print_retrieval)
