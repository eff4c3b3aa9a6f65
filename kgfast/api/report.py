"""`report`: a self-contained HTML page about a link predictor."""

from pathlib import Path

import torch

from kgfast.inference.artifacts.link_predictor import ModelSource, load_model
from kgfast.inference.report import render_report
from kgfast.runtime import use_threads
from kgfast.storage.artifacts import StrPath
from kgfast.storage.atomic import check_output_file, write_file


def report(
    model: ModelSource,
    out: StrPath = "report.html",
    *,
    relation: str | None = None,
    side: str = "tail",
    overwrite: bool = False,
    threads: int | None = None,
    device: str | torch.device | None = None,
) -> Path:
    """Writes a page of metrics, sample predictions, calibration, learning curves and embeddings.

    Args:
        model: A saved model's directory, or a `Model`.
        out: The HTML file.
        relation: The relation of the sample predictions. By default, the most tested ones.
        side: The side that the sample predictions rank, "tail" or "head".
        overwrite: Whether `out` may be replaced.
        threads, device: As `predict` takes them.

    Returns:
        The path of the page.
    """
    path = Path(out).expanduser()
    check_output_file(path, overwrite)
    with use_threads(threads):
        html = render_report(load_model(model, device), relation, side)
    write_file(path, lambda target: target.write_text(html, encoding="utf-8"), overwrite)
    return path
