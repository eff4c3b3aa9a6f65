"""`export` and `nearest` on a link predictor's entity embeddings."""

import numpy as np
import pyarrow.parquet as pq
import pytest

import kgfast
from kgfast import KgfastError


def test_exported_rows_match_names(special_names_model, tmp_path):
    table = special_names_model.network.entities.detach().numpy()
    expected = {
        name: table[special_names_model.graph.entities.resolve(name)].tolist()
        for name in special_names_model.graph.entities.ids.to_pylist()
    }
    for name in ("v.parquet", "v.npz", "projector"):
        kgfast.export(special_names_model, tmp_path / name)
    assert (
        dict(zip(*pq.read_table(tmp_path / "v.parquet").to_pydict().values(), strict=True))
        == expected
    )
    arrays = np.load(tmp_path / "v.npz")
    assert dict(zip(arrays["names"], arrays["vectors"].tolist(), strict=True)) == expected
    lines = (tmp_path / "projector/metadata.tsv").read_text(encoding="utf-8").splitlines()[1:]
    rows = np.loadtxt(tmp_path / "projector/vectors.tsv", np.float32).tolist()
    assert {
        line.split("\t")[1].lstrip("'"): row for line, row in zip(lines, rows, strict=True)
    } == expected
    with pytest.raises(KgfastError, match="cannot hold the space in 'New York'"):
        kgfast.export(special_names_model, tmp_path / "v.txt")


def test_nearest_entities_of_a_link_predictor(demo_run):
    rows = kgfast.nearest(demo_run.out, "chef 51", top=3)
    assert [row["entity"].split()[0] for row in rows] == ["chef"] * 3


def test_few_and_many_queries_have_the_same_nearest(demo_run):
    names = [f"chef {number}" for number in range(19, 25)]
    few, many = (kgfast.nearest(demo_run.model, queries, top=3) for queries in (names, names * 6))
    assert few == [pytest.approx(row, abs=1e-5) for row in many[: len(few)]]
