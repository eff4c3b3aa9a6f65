"""Options and option groups that several commands share.

An option group is a function. Its parameters are the options, and its result is keyword arguments
of the public function that the command calls.
"""

import glob
import sys
from collections.abc import Callable, Collection
from functools import cache, wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from kgfast.data.readers.options import ReadOptions
from kgfast.errors import KgfastError

Keywords = dict[str, Any]
Command = Callable[..., None]

TEXT_PANEL, _FILE_PANEL, _COMPUTE_PANEL = "Text", "Reading files", "Compute"
_get_signature = cache(signature)

Data = Annotated[
    list[str],
    Argument(help="demo, a public data set's name, a directory of splits, or one or more files."),
]
Graph = Annotated[
    list[str], Argument(help="What `train` takes, an edge list, or a graph or matrix file.")
]
ModelDirectory = Annotated[str, Argument(help="A saved model's directory.")]
Directed = Annotated[
    bool | None,
    Option(
        "--directed/--undirected",
        help="Walk edges only from source to target. By default, as the input states.",
    ),
]
Descriptions = Annotated[
    str | None,
    Option(help="By default, descriptions.tsv or RDF literals.", rich_help_panel=TEXT_PANEL),
]
Types = Annotated[str | None, Option(help="By default, types.tsv beside the data, or rdf:type.")]
Times = Annotated[
    str | None, Option(help="A file of entities' or triples' times, or a relation that gives them.")
]
Negatives = Annotated[str | None, Option(help="False triples. By default, those beside the data.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace existing output.")]
PerRelation = Annotated[bool, Option("--per-relation", help="Add a row for each relation.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
_Seed = Annotated[int, Option(help="Seeds the split and training.", rich_help_panel=_COMPUTE_PANEL)]
_Threads = Annotated[
    int | None, Option(help="By default, one per core.", rich_help_panel=_COMPUTE_PANEL)
]
_Device = Annotated[str, Option(help="cpu, cuda or cuda:N.", rich_help_panel=_COMPUTE_PANEL)]


def add_option_groups(
    *groups: Callable[..., Keywords], exclude: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Returns a decorator that appends the options of `groups` to the signature that typer reads.

    The command receives the groups' results as keyword arguments. Names in `exclude` are omitted
    from both the options and the results.
    """
    parameters = {
        group: [
            item for item in _get_signature(group).parameters.values() if item.name not in exclude
        ]
        for group in groups
    }

    def decorate(command: Command) -> Command:
        @wraps(command, assigned=("__name__", "__doc__"))
        def run_command(**values: Any) -> None:
            for group, items in parameters.items():
                keywords = group(**{item.name: values.pop(item.name) for item in items})
                values |= {name: value for name, value in keywords.items() if name not in exclude}
            command(**values)

        own = [x for x in signature(command).parameters.values() if x.kind != Parameter.VAR_KEYWORD]
        run_command.__signature__ = Signature(sum(parameters.values(), own))  # type: ignore[attr-defined]
        return run_command

    return decorate


def parse_file_options(
    columns: Annotated[
        str | None,
        Option(
            help="Head, relation and tail, by name or number: a,b,c.", rich_help_panel=_FILE_PANEL
        ),
    ] = None,
    header: Annotated[
        bool | None,
        Option(
            "--header/--no-header", help="Whether there is a header.", rich_help_panel=_FILE_PANEL
        ),
    ] = None,
    separator: Annotated[
        str | None, Option(help="A character, tab or space.", rich_help_panel=_FILE_PANEL)
    ] = None,
    encoding: Annotated[
        str, Option(help="Such as cp1252 or utf-16.", rich_help_panel=_FILE_PANEL)
    ] = "utf-8",
    weight_column: Annotated[
        str | None,
        Option(help="The column of weights, by name or number.", rich_help_panel=_FILE_PANEL),
    ] = None,
    time_column: Annotated[
        str | None,
        Option(help="The column of times, by name or number.", rich_help_panel=_FILE_PANEL),
    ] = None,
) -> Keywords:
    """The option group for how a table is parsed."""
    return {
        "read": ReadOptions(
            columns or None, header, separator, encoding, weight_column, time_column
        )
    }


def parse_graph_options(
    names: Annotated[str | None, Option(help="A file of entities and display names.")] = None,
    weighted: Annotated[
        bool | None,
        Option(
            "--weighted/--unweighted",
            help="Read a column of weights, or ignore weights.",
            rich_help_panel=_FILE_PANEL,
        ),
    ] = None,
) -> Keywords:
    """The option group for a graph's display names and edge weights."""
    return {"names": names, "weighted": weighted}


def parse_output_options(
    out: Annotated[str | None, Option(help="By default, a new directory under runs/.")] = None,
    overwrite: Overwrite = False,
) -> Keywords:
    """The option group for where a trained model is saved."""
    return {"out": out or True, "overwrite": overwrite}


def parse_hyperparameter_options(
    recipe: Annotated[
        str, Option(help="A name, such as default or paper, or a TOML file.")
    ] = "default",
    epochs: Annotated[int | None, Option(help="The maximum number of epochs.")] = None,
    dim: Annotated[int | None, Option(help="The embedding dimension.")] = None,
    lr: Annotated[float | None, Option(help="The learning rate.")] = None,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override any setting.")
    ] = None,
) -> Keywords:
    """The option group for hyperparameters. A dedicated flag takes precedence over --set."""
    overrides: Keywords = {}
    for text in settings or ():
        key, separator, value = text.partition("=")
        if not separator:
            raise KgfastError(f"--set takes KEY=VALUE, not {text!r}.")
        overrides[key.strip().replace("-", "_")] = value
    return {"recipe": recipe, "settings": overrides | drop_unset(epochs=epochs, dim=dim, lr=lr)}


def parse_compute_options(
    seed: _Seed = 0, threads: _Threads = None, device: _Device = "cpu"
) -> Keywords:
    """The option group of commands that train on the CPU by default."""
    return {"seed": seed, "threads": threads, "device": device}


def parse_auto_compute_options(
    seed: _Seed = 0,
    threads: _Threads = None,
    device: Annotated[
        str,
        Option(
            help="cpu, cuda or cuda:N. auto selects a GPU for a large graph.",
            rich_help_panel=_COMPUTE_PANEL,
        ),
    ] = "auto",
) -> Keywords:
    """The option group of commands that select their training device by default."""
    return parse_compute_options(seed, threads, device)


def parse_inference_options(
    seed: Annotated[
        int, Option(help="Has no effect: this is deterministic.", rich_help_panel=_COMPUTE_PANEL)
    ] = 0,
    threads: _Threads = None,
    device: _Device = "cpu",
) -> Keywords:
    """The option group of deterministic commands, which accept --seed and ignore it."""
    return {"threads": threads, "device": device}


def drop_unset(**values: Any) -> Keywords:
    """Returns the keyword arguments that are not None."""
    return {name: value for name, value in values.items() if value is not None}


def split_paths_from_names(arguments: list[str], has_names: bool) -> tuple[list[str], list[str]]:
    """Splits positional arguments into the input's paths and the further values of `--from`.

    An option takes one value, so `--from a b` leaves b positional. A further path exists, and
    directly follows the first one on the command line.
    """
    if not has_names:
        return arguments, []
    following = sys.argv[sys.argv.index(arguments[0], 2) :] if arguments[0] in sys.argv[2:] else []
    path_count = 1
    for argument, typed in zip(arguments[1:], following[1:], strict=False):
        if argument != typed or not (Path(argument).exists() or glob.glob(argument)):  # noqa: PTH207
            break
        path_count += 1
    return arguments[:path_count], arguments[path_count:]
