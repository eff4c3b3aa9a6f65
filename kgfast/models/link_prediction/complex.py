"""ComplEx (Trouillon et al. 2016), with N3 (Lacroix et al. 2018) and the relation loss (Chen et al.
2021). An embedding holds real parts, and then imaginary parts."""

from dataclasses import replace

from torch import Tensor

from kgfast.data.statistics import GraphStatistics
from kgfast.errors import KgfastError
from kgfast.models.link_prediction.distmult import DistMult
from kgfast.models.link_prediction.query_model import QuerySettings
from kgfast.ops.internal.complex_product import multiply_complex


class ComplEx(DistMult):
    """Scores a triple by Re(sum(h * r * conj(t))), with `dim` / 2 complex numbers each."""

    def __init__(self, entities: int, relations: int, settings: QuerySettings) -> None:
        if settings.dim % 2:
            raise KgfastError(
                f"dim must be even, not {settings.dim}: vectors hold complex numbers."
            )
        super().__init__(entities, relations, settings)

    @classmethod
    def get_recipes(cls, statistics: GraphStatistics) -> dict[str, QuerySettings]:
        distmult_recipes = super().get_recipes(statistics)
        weight = min(1.0, distmult_recipes["default"].relation_weight)
        default = replace(
            distmult_recipes["default"],
            dim=min(400, 2 * distmult_recipes["default"].dim),
            relation_weight=weight,
        )
        return {
            "default": default,
            "large": replace(default, dim=1000, n3=round(1.25 * default.n3, 3)),
            "paper": replace(distmult_recipes["paper"], dim=4000),
        }

    @property
    def learns_directions(self) -> bool:
        return True

    def entity_query(self, entity: Tensor, relation: Tensor) -> Tensor:
        return multiply_complex(
            self.rows(self.entities, entity), self.rows(self.relations, relation)
        )

    def relation_query(self, head: Tensor, tail: Tensor) -> Tensor:
        heads, tails = self.rows(self.entities, head), self.rows(self.entities, tail)
        return multiply_complex(tails, heads, conjugate=True)

    def get_n3_tables(self) -> tuple[Tensor, Tensor, bool]:
        return self.entities, self.relations, True
