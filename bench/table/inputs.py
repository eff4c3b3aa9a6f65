"""Generated inputs that nothing was tuned to. Each size has ten times the last one's triples."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import kgfast
from kgfast.data.writers import write_plain_tsv

TRIPLE_COUNTS = {"small": 15_000, "usual": 150_000, "large": 1_500_000}
RELATIONS, GROUP, CLASSES, HELD_OUT = 12, 50, 6, 1000


@dataclass(frozen=True)
class Inputs:
    """A directory with a data set, and with the models that jobs save for later ones."""

    directory: Path
    size: str

    def __truediv__(self, name: str) -> Path:
        return self.directory / name

    @property
    def entities(self) -> int:
        return TRIPLE_COUNTS[self.size] // 10

    def get_test_triple(self) -> list[str]:
        with (self / "data/test.tsv").open() as file:
            return file.readlines(200)[1].split()

    def make(self, seed: int) -> None:
        """Entities lie in groups, and each relation mostly leads from a group to one other, so that
        models have something to learn. Degrees follow a power law."""
        rng, count, entities = np.random.default_rng(seed), TRIPLE_COUNTS[self.size], self.entities
        groups = entities // GROUP
        heads = (rng.random(count) ** 2.5 * entities).astype(int)
        heads[:entities] = np.arange(entities)
        relations = (rng.random(count) ** 2 * RELATIONS).astype(int)
        reached = (heads % groups + relations * CLASSES) % groups
        tails = reached + groups * (rng.random(count) ** 2 * GROUP).astype(int)
        is_noise = rng.random(count) < 0.2
        tails[is_noise] = rng.random(is_noise.sum()) ** 5 * entities
        names = _create_names("entity/", rng.permutation(entities))
        triples = pa.table(
            [names.take(heads), _create_names("relation/", relations), names.take(tails)],
            ["head", "relation", "tail"],
        ).take(rng.permutation(count))
        self.directory.mkdir(parents=True)
        write_plain_tsv(triples, self / "triples.tsv")
        kgfast.split(triples, self / "data", valid=HELD_OUT / count, test=HELD_OUT / count)
        sample = triples[: count // 100]
        write_plain_tsv(
            sample.set_column(0, "head", [_create_names("new/", heads[: len(sample)])]),
            self / "week.tsv",
        )
        queries = sample.set_column(2, "tail", [["?"] * len(sample)])
        write_plain_tsv(queries, self / "queries.tsv")
        write_plain_tsv(queries[:100], self / "few.tsv")
        labelled = rng.choice(entities, entities // 100 + 100, replace=False)
        labels = {
            "entity": names.take(labelled),
            "label": _create_names("c", labelled % groups % CLASSES),
        }
        write_plain_tsv(pa.table(labels), self / "classes.tsv")
        write_plain_tsv(pa.table({"seed": names.take(labelled[:64])}), self / "seeds.tsv")
        words = (rng.random((8, entities)) ** 4 * entities**0.8).astype(int)
        words[0] = np.arange(entities) % groups
        texts = pc.binary_join_element_wise(*(_create_names("w", row) for row in words), " ")
        write_plain_tsv(pa.table({"entity": names, "text": texts}), self / "text.tsv")


def _create_names(prefix: str, numbers: np.ndarray) -> pa.Array:
    return pc.binary_join_element_wise(prefix, pa.array(numbers).cast(pa.string()), "")
