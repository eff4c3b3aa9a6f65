import gzip
import hashlib
import io
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from kgfast import KgfastError, classify, load_graph
from kgfast.data.builtin.public import DATA_SETS

CONTENT = {"train": b"a\tr\tb\r\nb\tr\tc\r\n", "valid": b"a\tr\tc\n", "test": b"c\tr\ta\n"}


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """serve(name) lays a data set out as its publisher does, on a loopback server."""
    root = tmp_path / "site"
    root.mkdir()
    monkeypatch.setenv("KGFAST_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=root))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def serve(name):
        entry, file = DATA_SETS[name], "{split}.txt"
        if entry.member:
            file = "data.tgz"
            with tarfile.open(root / file, "w:gz") as archive:
                members = {entry.member.format(split=s): c for s, c in CONTENT.items()}
                if entry.label_columns:
                    header = "id\t{1}\t{0}\r\n".format(*entry.label_columns).encode()
                    members = {
                        entry.member: gzip.compress(b"<x:a> <x:r> <x:b> .\n<x:b> <x:r> <x:c> .\n"),
                        "trainingSet.tsv": header + b"1\tup\tx:a\r\n2\tdown\tx:b\r\n",
                        "testSet.tsv": header + b"3\tup\tx:c\r\n",
                    }
                for inside, content in members.items():
                    member = tarfile.TarInfo("../../" + inside)
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
        for split, content in CONTENT.items():
            (root / f"{split}.txt").write_bytes(content)
        digest = entry.sha256 and hashlib.sha256((root / file).read_bytes()).hexdigest()
        url = f"http://127.0.0.1:{server.server_port}/{file}"
        monkeypatch.setitem(DATA_SETS, name, entry._replace(url=url, sha256=digest))
        return root

    yield serve
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("name", [n for n, d in DATA_SETS.items() if not d.label_columns])
def test_downloads_once(serve, name, tmp_path):
    root = serve(name)
    for spelling in (name, name.upper().replace("-", "")):
        assert [len(rows) for rows in load_graph(spelling).splits.values()] == [2, 1, 1]
        for path in root.iterdir():
            path.unlink()
    assert {path.name for path in tmp_path.iterdir()} == {"site", "cache"}


@pytest.mark.parametrize("name", ["wn18rr", "wn18"])
def test_a_bad_download_is_refused_and_not_kept(serve, name):
    archive = serve(name) / "data.tgz"
    good = archive.read_bytes()
    archive.write_bytes(b"<html>moved</html>")
    with pytest.raises(KgfastError, match=f"Cannot fetch {name}"):
        load_graph(name)
    archive.write_bytes(good)
    assert len(load_graph(name).train) == 2


@pytest.mark.parametrize("name", ["aifb", "mutag", "bgs", "am"])
def test_rdf_sets_bring_their_labels(serve, name):
    serve(name)
    run = classify(name, epochs=1)
    assert run.model.classes.ids.to_pylist() == ["down", "up"] and run.test["entities"] == 1
