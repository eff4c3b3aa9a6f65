"""`export`: embeddings with their names, in a format that other programs read."""

from functools import partial
from pathlib import Path

from kgfast.errors import create_choice_error
from kgfast.inference.artifacts.link_predictor import Model
from kgfast.inference.artifacts.vectors import Vectors, get_entity_vectors
from kgfast.inference.vector_formats import PROJECTOR_WRITERS, WRITERS_BY_SUFFIX, check_names
from kgfast.storage.artifacts import StrPath
from kgfast.storage.atomic import check_output_file, write_file


def export(model: Vectors | Model | StrPath, file: StrPath, overwrite: bool = False) -> None:
    """Writes a model's entity embeddings, [entity_count, dim], with their names.

    Args:
        model: what `embed` or `train` returned, or its directory.
        file: a .parquet or .npz file, or word2vec text as .txt or .vec. Without a suffix, a
            directory for the TensorBoard projector.
        overwrite: whether existing files may be replaced.
    """
    path = Path(file).expanduser()
    if (suffix := path.suffix.lower()) and suffix not in WRITERS_BY_SUFFIX:
        raise create_choice_error("file ending", path.suffix, WRITERS_BY_SUFFIX)
    model = get_entity_vectors(model)
    if suffix:
        writers = {path: WRITERS_BY_SUFFIX[suffix]}
    else:
        check_names(model.nodes, r"[\t\r\n]", "The projector cannot hold the tab or line break")
        path.mkdir(exist_ok=True)
        writers = {path / name: write for name, write in PROJECTOR_WRITERS.items()}
    for target in writers:
        check_output_file(target, overwrite)
    for target, write in writers.items():
        write_file(target, partial(write, model.nodes, model.vectors.numpy(force=True)), overwrite)
