"""The similarity of two entities' descriptions, as features for the blend."""

from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor, nn

from kgfast.data.rows import Ids
from kgfast.text.tf_idf import compute_tf_idf

_CSR_PARTS = ("offsets", "words", "weights")


class TextSimilarity(nn.Module):
    """TF-IDF cosine similarities.

    The words before a description's first comma, colon or full stop count as the entity's name,
    since one description often mentions another entity.

    Args:
        tensors: the state dict: the CSR parts of the "text" and "name" matrices.
    """

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)
        self._matrices: tuple[Any, ...] = ()

    @classmethod
    def from_descriptions(cls, texts: pa.Array) -> Self:
        """Computes the TF-IDF matrices of `texts`, one string per entity."""
        names = pc.replace_substring_regex(texts, r"(?s)([,:;]|\. ).*", "")
        full_texts, vocabulary = compute_tf_idf(texts)
        tensors: dict[str, Tensor] = {}
        for prefix, rows in (("text", full_texts), ("name", compute_tf_idf(names, vocabulary)[0])):
            parts = (rows.crow_indices(), rows.col_indices().int(), rows.values())
            tensors |= {f"{prefix}_{part}": x for part, x in zip(_CSR_PARTS, parts, strict=True)}
        return cls(tensors)

    def compute_scores(self, entities: Ids) -> list[Tensor]:
        """Compares `entities` [rows] with all entities, giving an entity 0 with itself.

        Returns:
            Each [rows, entities]: text with text, text with name, and name with text.
        """
        texts, names, by_text, by_name = self._matrices = self._matrices or self._create_matrices()
        products = (texts[entities] @ by_text, texts[entities] @ by_name, names[entities] @ by_text)
        similarities = [torch.from_numpy(product.toarray()) for product in products]
        for scores in similarities:
            scores[range(len(entities)), entities] = 0
        return similarities

    def _create_matrices(self) -> tuple[Any, ...]:
        from scipy.sparse import csr_array

        matrices = []
        for prefix in ("text", "name"):
            offsets, words, weights = (
                self.get_buffer(f"{prefix}_{p}").cpu().numpy() for p in _CSR_PARTS
            )
            shape = (len(offsets) - 1, int(self.get_buffer("text_words").max()) + 1)
            matrices.append(csr_array((weights, words, offsets), shape))
        return *matrices, *(matrix.T.tocsr() for matrix in matrices)
