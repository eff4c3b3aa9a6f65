"""The text features of a node classifier: TF-IDF, sentence embeddings, or the user's vectors."""

import logging
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from kgfast.data.dataset import Dataset
from kgfast.data.names import Names
from kgfast.data.network import Network
from kgfast.errors import KgfastError
from kgfast.text.tf_idf import Vocabulary, compute_tf_idf

log = logging.getLogger("kgfast")


@dataclass(frozen=True)
class TextSource:
    """Either `descriptions`, with an optional sentence-transformers `model_name`, or `vectors`."""

    descriptions: pa.Array | None = None
    model_name: str | None = None
    vectors: Tensor | None = None

    @classmethod
    def from_dataset(
        cls, dataset: Dataset[Network], model_name: str | None, vectors: tuple[pa.Array, Any] | None
    ) -> Self:
        """Takes `vectors`, which is entity names and their rows, or else the descriptions."""
        if vectors is not None:
            if model_name or (
                dataset.has_override("descriptions") and dataset.has_source("descriptions")
            ):
                raise KgfastError("`text_vectors` replaces `descriptions` and `text_model`.")
            return cls(vectors=_align_vectors(*vectors, dataset.entities))
        descriptions = dataset.get_descriptions()
        if model_name and descriptions is None:
            raise KgfastError("`text_model` needs descriptions, and there are none.")
        return cls(descriptions, model_name)

    def compute_features(
        self, device: torch.device, progress: bool, vocabulary: Vocabulary | None = None
    ) -> tuple[Tensor | None, Vocabulary | None]:
        """Returns features, [entity_count, width] or None, and for TF-IDF their vocabulary.

        TF-IDF features are CSR, over `vocabulary` if it is given. Others are dense.
        """
        if self.descriptions is None:
            return None if self.vectors is None else self.vectors.to(device), None
        if self.model_name:
            return _encode_sentences(self.descriptions, self.model_name, device, progress), None
        features, vocabulary = compute_tf_idf(self.descriptions, vocabulary)
        return (features.to(device), vocabulary) if len(vocabulary.words) else (None, None)


def _align_vectors(names: pa.Array, rows: Any, entities: Names) -> Tensor:
    """Returns [len(entities), width], with zeros for entities that `names` lacks."""
    try:
        rows = np.asarray(rows, np.float32)
    except ValueError as error:
        raise KgfastError(f"Text vectors must be numbers, all of one length: {error}") from error
    if rows.ndim != 2 or len(rows) != len(names) or not rows.size or not np.isfinite(rows).all():
        raise KgfastError("Text vectors need one row of finite numbers for each name.")
    ids = entities.find_indices(names)
    if (ids < 0).all():
        reason = entities.describe_missing_name(names[0].as_py())
        raise KgfastError(f"No text vector is of an entity. {reason}")
    log.info("Found text vectors for %d of %d entities.", (ids >= 0).sum(), len(entities))
    vectors = np.zeros((len(entities), rows.shape[1]), np.float32)
    vectors[ids[ids >= 0]] = rows[ids >= 0]
    return torch.from_numpy(vectors)


def _encode_sentences(
    texts: pa.Array, model_name: str, device: torch.device, progress: bool
) -> Tensor:
    """Returns unit rows, and zeros for empty texts. Each distinct text is encoded once."""
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError as error:
        raise KgfastError(
            "`text_model` needs an extra. In the kgfast clone, run: pip install '.[text]'"
        ) from error
    try:
        encoder = SentenceTransformer(model_name, device=str(device), trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise KgfastError(f"Cannot load the text model {model_name}: {error}") from error
    distinct = texts.dictionary_encode()
    vectors = encoder.encode(
        distinct.dictionary.to_pylist(), normalize_embeddings=True, show_progress_bar=progress
    )
    vectors[np.asarray(pc.equal(distinct.dictionary, ""))] = 0
    return torch.from_numpy(vectors[np.asarray(distinct.indices)]).float().to(device)
