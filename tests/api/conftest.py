import pytest

import kgfast


@pytest.fixture(scope="package")
def special_names_model():
    """A model whose names look like numbers, spreadsheet formulas and HTML."""
    names = ["New York", "New_York", "10", "2", "Zoë", "=1+1", "<script>alert(1)</script>"]
    triples = [(a, "</td><img src=x>", b) for a in names for b in names if a < b]
    return kgfast.train(triples, epochs=2, dim=4, progress=False).model
