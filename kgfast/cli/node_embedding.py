"""The commands of node embedding and personalized PageRank."""

from typing import Annotated, Any

from typer import Argument, Option

from kgfast.cli import options, output
from kgfast.errors import KgfastError

EmbeddingDirectory = Annotated[str, Argument(help="A directory that `embed` or `train` saved.")]


@options.add_option_groups(
    options.parse_output_options,
    options.parse_hyperparameter_options,
    options.parse_graph_options,
    options.parse_file_options,
    options.parse_compute_options,
)
def embed(
    graph: options.Graph,
    model: Annotated[str, Option(help="deepwalk, node2vec, rdf2vec or ssme.")] = "deepwalk",
    labels: Annotated[str | None, Option(help="Nodes and labels, for evaluation.")] = None,
    protocol: Annotated[str, Option(help="The classifier: logistic or perceptron.")] = "logistic",
    repeats: Annotated[int, Option(help="Random splits of the labels.")] = 10,
    queries: Annotated[
        list[str] | None, Option("--nearest", help="List this node's nearest neighbours.")
    ] = None,
    directed: options.Directed = None,
    p: Annotated[float | None, Option(help="node2vec's return parameter.")] = None,
    q: Annotated[float | None, Option(help="node2vec's in-out parameter.")] = None,
    as_json: options.Json = False,
    **shared: Any,
) -> None:
    """Learn and save node embeddings, and evaluate them if there are labels."""
    from kgfast.api.embed import embed
    from kgfast.api.nearest import nearest

    shared["settings"] |= options.drop_unset(p=p, q=q)
    result = embed(
        graph, model, labels=labels, protocol=protocol, repeats=repeats, directed=directed, **shared
    )
    report = result.report()
    if queries:
        report["nearest"] = nearest(result.model, queries, threads=shared["threads"])
    output.print_result(report, as_json, output.print_embedding)


@options.add_option_groups(options.parse_inference_options)
def nearest(
    model: EmbeddingDirectory,
    names: Annotated[list[str], Argument(help="Nodes' ids or display names.")],
    top: Annotated[int, Option(help="Neighbours per node.")] = 10,
    as_json: options.Json = False,
    **shared: Any,
) -> None:
    """List these nodes' nearest neighbours by the cosine of their embeddings."""
    from kgfast.api.nearest import nearest

    output.print_result(nearest(model, names, top=top, **shared), as_json, output.print_rows)


def export(
    model: EmbeddingDirectory,
    file: Annotated[
        str, Argument(help=".parquet, .npz, word2vec text as .txt, or a directory for TensorBoard.")
    ],
    overwrite: options.Overwrite = False,
) -> None:
    """Write embeddings with their names for other programs."""
    from kgfast.api.export import export

    export(model, file, overwrite)


@options.add_option_groups(
    options.parse_graph_options, options.parse_file_options, options.parse_inference_options
)
def rwr(
    graph: options.Graph,
    seeds: Annotated[
        list[str] | None, Option("--from", metavar="NAME ...", help="The seeds of one set.")
    ] = None,
    sets: Annotated[
        str | None, Option(help="A file of sets and seeds, or of single seeds.")
    ] = None,
    restart: Annotated[float, Option(help="The probability of returning to a seed.")] = 0.15,
    top: Annotated[int, Option(help="Entities per set.")] = 10,
    directed: options.Directed = None,
    type: Annotated[str | None, Option(help="List only entities of this type.")] = None,
    types: options.Types = None,
    exclude_seeds: Annotated[bool, Option("--exclude-seeds", help="Do not list seeds.")] = False,
    relation_weights: Annotated[
        list[str] | None,
        Option("--relation-weight", metavar="NAME=WEIGHT", help="Other relations keep 1."),
    ] = None,
    tolerance: Annotated[float, Option(help="The maximum total error of a set's scores.")] = 1e-6,
    local: Annotated[bool, Option("--local", help="Approximate, near the seeds only.")] = False,
    as_json: options.Json = False,
    **shared: Any,
) -> None:
    """Rank entities by personalized PageRank from some seeds. With none, by PageRank."""
    from kgfast.api.rwr import rwr

    graph, more_seeds = options.split_paths_from_names(graph, bool(seeds))
    pairs = [text.rpartition("=") for text in relation_weights or ()]
    if not all(separator for _, separator, _ in pairs):
        raise KgfastError("--relation-weight takes NAME=WEIGHT.")
    rows = rwr(
        graph,
        seeds and seeds + more_seeds,
        sets=sets,
        restart=restart,
        top=top,
        directed=directed,
        relation_weights={name: weight for name, _, weight in pairs},
        type=type,
        types=types,
        exclude_seeds=exclude_seeds,
        tolerance=tolerance,
        local=local,
        **shared,
    )
    output.print_result(rows, as_json, output.print_rows, "#.6g")
