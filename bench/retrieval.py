"""The PRA paper's comparison on other graphs: python -m bench.retrieval DATA [TASK ...]"""

import sys
from pathlib import Path

import kgfast

PAPER = {"recipe": "paper", "queries": 1000, "budget": 20_000}
COLUMNS = {
    "RWR": PAPER | {"model": "rwr"},
    "trained RWR": PAPER | {"model": "trained-rwr"},
    "PRA": PAPER,
    "query-independent": PAPER | {"independent": True},
    "popular": PAPER | {"popular": 20},
    "both": PAPER | {"independent": True, "popular": 20},
    "default": {},
}


def read_rows(path):
    return [tuple(line.split("\t")) for line in path.read_text(encoding="utf-8").splitlines()]


def create_tasks(data):
    """A venue's name changes from year to year, so its series stands in for it."""
    series = read_rows(data / "aan/series.tsv")
    triples = [
        triple for triple in read_rows(data / "aan/triples.tsv") if triple[1] != "published_in"
    ] + series
    types = [row for row in read_rows(data / "aan/types.tsv") if row[1] != "venue"]
    types += sorted({(venue, "venue") for _, _, venue in series})
    papers = {"graph": triples, "types": types, "times": "in_year", "given": ["has_term"]}
    return {
        "venue": (papers | {"answers": "published_in", "given": ["has_term", "written_by"]}, 4),
        "reference": (papers | {"answers": "cites", "given": ["has_term", "written_by"]}, 3),
        "expert": (papers | {"answers": "written_by"}, 3),
        "gene": ({"graph": data / "hetionet-5k", "answers": "DaG"}, 3),
        "gene-full": ({"graph": data / "hetionet", "answers": "DaG"}, 3),
    }


if __name__ == "__main__":
    tasks = create_tasks(Path(sys.argv[1]))
    for name in sys.argv[2:] or tasks:
        task, length = tasks[name]
        for column, options in COLUMNS.items():
            run = kgfast.retrieve(**task, **options, **({"length": length} if options else {}))
            print(name, column, run.test, f"{run.seconds['train']:.1f} s", flush=True)
