"""Every job, as a command and from Python. Each runs from files to files."""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import kgfast
import kgfast.cli
from bench.peers import jobs as peers
from bench.table.inputs import Inputs
from bench.table.measurement import Cost, measure_cost

# A peer does its job, and returns the seconds of any work that it timed in part and left out.
Peer = Callable[[Inputs, Path], float | None]


class Job(NamedTuple):
    """`line` is the command, where @ stands for the inputs' directory and OUT for a new path.
    With `saves`, OUT is kept under that name for the jobs that come later."""

    line: str
    peer: Peer | None = None
    saves: str | None = None
    library: str = "PyTorch"  # the peer's


def _create_training_job(model: str, options: str = "", peer: Peer | None = None) -> Job:
    line = f"train @data --model {model} --out OUT {options or '--epochs 1'}"
    return Job(line, peer or peers.Training(model), model)


_QUERY = "--head HEAD --relation RELATION"
_WALKS = "--recipe paper --set walks=1 --set reuse=1 --out OUT"
JOBS = {
    "inspect": Job("inspect @triples.tsv", peers.inspect, library="pandas"),
    "split": Job("split @triples.tsv --out OUT", peers.split, library="PyKEEN"),
    **{
        f"train {model}": _create_training_job(model)
        for model in ("ssme", "complex", "distmult", "conve", "transe")
    },
    "train transe, margin": _create_training_job(
        "transe", "--recipe paper --epochs 20", peers.margin_training
    )._replace(saves=None),
    "train text-transe": _create_training_job("text-transe", "--epochs 1 --descriptions @text.tsv"),
    "train pra": Job("train @data --model pra --set queries=1000 --out OUT", saves="pra"),
    "train blend": Job(
        "train @data --model blend --vectors @ssme --descriptions @text.tsv --set queries=200"
        " --out OUT"
    ),
    "update": Job("update @distmult @week.tsv --out OUT"),
    "tune": Job("tune @data --model transe --recipe paper --set epochs=2 --trials 3 --out OUT"),
    "evaluate": Job("evaluate @distmult", peers.evaluate),
    "predict one": Job(f"predict @distmult {_QUERY}", peers.predict_one),
    "predict a file": Job(
        "predict @distmult --queries @queries.tsv --out OUT.csv", peers.predict_file
    ),
    "predict with reasons": Job("predict @pra --queries @few.tsv --reasons --out OUT.csv"),
    "explain": Job("explain @ssme HEAD RELATION TAIL"),
    "report": Job("report @ssme --out OUT.html"),
    "relations": Job("relations @ssme"),
    "words": Job("words @text-transe RELATION"),
    "classify rgcn": Job(
        "classify @triples.tsv --labels @classes.tsv --model rgcn --recipe paper --out OUT",
        peers.classify,
        "rgcn",
        library="PyG",
    ),
    "classify drgcn": Job(
        "classify @triples.tsv --labels @classes.tsv --descriptions @text.tsv --out OUT"
    ),
    "classify rwr": Job("classify @triples.tsv --labels @classes.tsv --model rwr --out OUT"),
    "classify rdf2vec": Job(
        "classify @triples.tsv --labels @classes.tsv --model rdf2vec --set walks=1 --out OUT"
    ),
    "classes": Job("classes @rgcn --graph @triples.tsv --out OUT.csv"),
    "embed deepwalk": Job(
        f"embed @triples.tsv {_WALKS}", peers.Embedding(1.0), "deepwalk", library="gensim"
    ),
    "embed node2vec": Job(
        f"embed @triples.tsv --model node2vec {_WALKS}", peers.Embedding(0.25), library="gensim"
    ),
    "nearest": Job("nearest @deepwalk HEAD", peers.nearest),
    "export": Job("export @deepwalk OUT.txt", peers.export, library="gensim"),
    "rwr": Job("rwr @triples.tsv --from HEAD", peers.rwr_one),
    "rwr, 64 sets": Job("rwr @triples.tsv --sets @seeds.tsv", peers.rwr_sets),
    "retrieve": Job("retrieve @triples.tsv --answers relation/11 --set queries=500 --out OUT"),
}


def find_missing_dependencies(name: str, inputs: Inputs) -> list[str]:
    """The jobs that have yet to save a model that this one reads."""
    words = JOBS[name].line.split()
    producers = {job.saves: other for other, job in JOBS.items() if f"@{job.saves}" in words}
    return [producer for saved, producer in producers.items() if not (inputs / str(saved)).exists()]


def run_job(name: str, inputs: Inputs, interface: str) -> Cost:
    job = JOBS[name]
    with tempfile.TemporaryDirectory(dir=inputs.directory) as directory:
        out = Path(directory, "out")
        if interface == "peer":
            assert job.peer is not None
            return measure_cost(lambda: job.peer(inputs, out))
        parts = dict(zip(("HEAD", "RELATION", "TAIL"), inputs.get_test_triple(), strict=True))
        words = [parts.get(word, word) for word in job.line.split()]
        words = [w.replace("OUT", str(out)).replace("@", f"{inputs.directory}/") for w in words]
        cost = measure_cost(
            _prepare_command(words) if interface == "command" else _prepare_call(*words)
        )
        if job.saves and not (inputs / job.saves).exists():
            out.rename(inputs / job.saves)
        return cost._replace(result=None)


def _prepare_command(words: list[str]) -> Callable[[], None]:
    def work() -> None:
        sys.argv[1:] = words
        try:
            kgfast.cli.run()
        except SystemExit as stop:
            if stop.code:
                raise RuntimeError(f"kgfast {' '.join(words)}: {stop.code}") from None

    return work


def _prepare_call(function_name: str, *words: str) -> Callable[[], Any]:
    """The function of the same name, with each flag as a keyword."""
    first = next((i for i, word in enumerate(words) if word.startswith("--")), len(words))
    options: dict[str, Any] = {}
    for flag in " ".join(["", *words[first:]]).split(" --")[1:]:
        key, _, value = flag.removeprefix("set ").replace("=", " ").partition(" ")
        options["seeds" if key == "from" else key] = (
            int(value) if value.isdigit() else value or True
        )
    return lambda: getattr(kgfast, function_name)(*words[:first], **options)
