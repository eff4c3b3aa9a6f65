import itertools
import json
import multiprocessing
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import kgfast
from kgfast import KgfastError


@pytest.fixture
def directory(demo_run, tmp_path):
    return shutil.copytree(demo_run.out, tmp_path / "model")


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_overwriting_needs_a_flag_and_keeps_other_files(demo_run, directory):
    (directory / "triples-20240101.parquet").write_text("mine")
    before = read_files(directory)
    with pytest.raises(KgfastError, match="`overwrite=True`"):
        kgfast.train("demo", out=directory)
    assert read_files(directory) == before
    demo_run.model.save(directory, overwrite=True)
    assert (
        len(read_files(directory)) == len(before)
        and read_files(directory)["triples-20240101.parquet"] == b"mine"
    )


def test_every_file_is_as_readable_as_the_manifest(demo_run):
    assert len({path.stat().st_mode for path in demo_run.out.iterdir()}) == 1


def test_another_programs_manifest_is_never_replaced(demo_run, tmp_path):
    (tmp_path / "model.json").write_text('{"layers": 3}')
    with pytest.raises(KgfastError, match="did not write it"):
        demo_run.model.save(tmp_path, overwrite=True)


def test_a_failed_save_leaves_the_old_model(demo_run, directory, monkeypatch):
    def write_to_full_disk(names, path):
        path.write_text("half")
        raise OSError("No space left on device")

    before = read_files(directory)
    monkeypatch.setattr("pyarrow.parquet.write_table", write_to_full_disk)
    with pytest.raises(KgfastError, match="No space"):
        demo_run.model.save(directory, overwrite=True)
    assert read_files(directory) == before


@pytest.mark.parametrize("name", ["weights", "triples", "entities", "relations", "model"])
def test_a_damaged_model_is_refused(directory, name):
    (path,) = directory.glob(f"{name}*")
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(KgfastError, match="damaged"):
        kgfast.load(directory)


def test_a_newer_format_is_refused(directory):
    manifest = directory / "model.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(KgfastError, match="newer kgfast"):
        kgfast.load(directory)


# Never regenerate these directories: they stand for what users have saved.
FORMAT_1 = Path(__file__).parent / "format-1"


@pytest.mark.parametrize(
    "directory", sorted(FORMAT_1.iterdir()), ids=lambda directory: directory.name
)
def test_format_1_still_opens(directory):
    expected = json.loads((directory / "predictions.json").read_text())
    if directory.name == "vectors":
        results = [kgfast.nearest(directory, "n0")]
    elif directory.name == "retriever":
        results = [kgfast.load_retriever(directory).answer("n0")]
    elif directory.name == "classifier":  # from its saved predictions, and then from its weights
        ring = [(f"n{i}", f"plus{s}", f"n{(i + s) % 6}") for i in range(6) for s in (1, 2, 3)]
        new_graph = {
            "graph": ring,
            "descriptions": {f"n{i}": ["red one", "blue one"][i % 2] for i in range(5)},
        }
        results = [kgfast.classes(directory, **options).to_pylist() for options in ({}, new_graph)]
    else:
        queries = [("n0", "plus1", "?"), ("?", "plus2", "n0"), ("n0", "?", "n4")]
        results = [
            kgfast.predict(
                directory, queries=queries[: 2 + (directory.name in ("default", "paper"))]
            )
        ]
    for actual in results:
        assert actual == [pytest.approx(row, abs=1e-5) for row in expected]


def test_one_flipped_bit_is_found(directory):
    (path,) = directory.glob("weights*")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(KgfastError, match="has changed since it was saved"):
        kgfast.load(directory)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_kill_at_any_point_leaves_the_old_model_or_the_new(demo_run, directory):
    """The saving process dies at its first, second, third ... use of the file system."""

    def save_until_killed(count):
        events = itertools.count()

        def exit_on_event(event, _):
            if (event == "open" or event.startswith("os.")) and next(events) == count:
                os._exit(9)

        sys.addaudithook(exit_on_event)
        replace(demo_run.model, training={"seed": count}).save(directory, overwrite=True)

    seeds = [0]
    for count in itertools.count(1):
        process = multiprocessing.get_context("fork").Process(
            target=save_until_killed, args=[count]
        )
        process.start()
        process.join()
        seeds.append(kgfast.load(directory).training["seed"])
        assert seeds[-1] in (seeds[-2], count)
        if process.exitcode != 9:
            break
    assert process.exitcode == 0 and seeds[10] == 0 and seeds[-2:] == [count - 1, count]
