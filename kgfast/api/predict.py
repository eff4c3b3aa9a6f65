"""`predict`: link prediction and triple classification."""

from typing import Any

import torch

from kgfast.data.readers.options import ReadOptions
from kgfast.inference.artifacts.link_predictor import ModelSource
from kgfast.inference.prediction import Predictions
from kgfast.inference.session import InferenceSession
from kgfast.storage.artifacts import StrPath


def predict(
    model: ModelSource,
    *,
    head: str | None = None,
    relation: str | None = None,
    tail: str | None = None,
    queries: Any = None,
    side: str | None = None,
    missing: bool = False,
    head_text: str | None = None,
    tail_text: str | None = None,
    graph: Any = None,
    top: int = 10,
    include_known: bool = False,
    reasons: bool = False,
    base_rate: float | None = None,
    out: StrPath | None = None,
    overwrite: bool = False,
    read: ReadOptions | None = None,
    threads: int | None = None,
    device: str | torch.device | None = None,
) -> Predictions:
    """Given two parts of a triple, ranks the third. Given all three, scores the triple.

    For many calls with one model, an `InferenceSession` is faster.

    Args:
        model: A saved model's directory, or a `Model`.
        head, relation, tail: Ids or display names.
        queries: A file or table of queries, with the open part blank or "?". Those that cannot be
            answered, as with an unknown name, are logged and listed in the result's `skipped`.
        side: With a relation alone, "head" or "tail": ranks that side for each entity that fits the
            other.
        missing: With `side`, queries only the entities that have no known value.
        head_text, tail_text: For a text model, a new entity's description in place of a name.
        graph: Another graph for an nbfnet or pra model to read in place of its own, as
            `load_graph` takes it. Its entities may be new.
        top: The number of answers to each query.
        include_known: Whether known triples may be answers.
        reasons: Adds the triples of each answer's strongest path.
        base_rate: The fraction of true triples to assume, in place of the calibration's own.
        out: A .tsv, .csv or .parquet file that the rows stream to. Then none are returned.
        overwrite: Whether `out` may be replaced.
        read: How to parse `queries` and `graph`.
        threads: The number of CPU threads. By default, torch's own.
        device: Where to score. By default, a loaded model's own device, or else the CPU.

    Returns:
        Rows of head, relation, tail and score, query by query and best first. Models with display
        names add head_name, relation_name and tail_name, and calibrated ones probability. A whole
        triple adds tail_score, head_score, tail_probability and head_probability.
    """
    session = InferenceSession(model, device, graph=graph, read=read, build_indices=False)
    return session.predict(
        head=head,
        relation=relation,
        tail=tail,
        queries=queries,
        side=side,
        missing=missing,
        head_text=head_text,
        tail_text=tail_text,
        top=top,
        include_known=include_known,
        reasons=reasons,
        base_rate=base_rate,
        out=out,
        overwrite=overwrite,
        read=read,
        threads=threads,
    )
