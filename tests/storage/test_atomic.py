"""What a killed save leaves never blocks the next one, which removes it."""

import itertools
import multiprocessing
import os
import sys
from pathlib import Path

import pytest

from kgfast import KgfastError
from kgfast.storage import atomic

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def run_until_killed(function, event_count):
    """Runs `function` in a child that dies at that file system call. Returns whether it died."""

    def run_child():
        events = itertools.count()

        def exit_on_event(event, _):
            if (event == "open" or event.startswith("os.")) and next(events) == event_count:
                os._exit(9)

        sys.addaudithook(exit_on_event)
        function()

    process = multiprocessing.get_context("fork").Process(target=run_child)
    process.start()
    process.join()
    assert process.exitcode in (0, 9)
    return process.exitcode == 9


def save_empty_files(directory, overwrite, write=Path.touch):
    atomic.write_directory(directory, {}, {"a.safetensors": write, "b.parquet": write}, overwrite)


def list_artifact_files(directory):
    path_of = atomic.read_manifest(directory)[1]
    return {directory / "model.json", path_of("a.safetensors"), path_of("b.parquet")}


@pytest.mark.parametrize("replaces_model", [False, True])
def test_the_next_save_removes_what_a_kill_at_any_point_left(tmp_path, replaces_model):
    for event_count in itertools.count():
        directory, user_files = tmp_path / str(event_count), set()
        if replaces_model:
            save_empty_files(directory, False)
            user_files = {directory / "b-20240101.parquet"}
            Path.touch(*user_files)
        was_killed = run_until_killed(
            lambda directory=directory: save_empty_files(directory, replaces_model), event_count
        )
        has_model = (directory / "model.json").exists()
        assert has_model >= replaces_model
        assert not has_model or list_artifact_files(directory) <= set(directory.iterdir())
        save_empty_files(directory, overwrite=has_model)
        assert set(directory.iterdir()) == list_artifact_files(directory) | user_files
        if not was_killed:
            break
    assert event_count > 10


def test_of_two_concurrent_saves_one_fails_and_the_other_is_whole(tmp_path):
    def save_concurrently(path):
        if not (tmp_path / "model.json").exists():
            save_empty_files(tmp_path, False)

    with pytest.raises((OSError, KgfastError)):
        save_empty_files(tmp_path, False, save_concurrently)
    assert set(tmp_path.iterdir()) == list_artifact_files(tmp_path)


def test_a_new_run_removes_only_stale_saves_under_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = atomic.create_run_directory()
    assert run_until_killed(lambda: save_empty_files(first, False, lambda _: os._exit(9)), -1)
    atomic.create_run_directory()
    assert any(first.iterdir())
    monkeypatch.setattr(atomic, "_STALE_SECONDS", -1)
    atomic.create_run_directory()
    assert not any(first.iterdir())


def test_the_next_write_of_a_file_removes_its_partial_copy(tmp_path):
    def write_and_exit(partial):
        partial.touch()
        os._exit(9)

    path = tmp_path / "answers.csv"
    assert run_until_killed(lambda: atomic.write_file(path, write_and_exit, False), -1)
    assert any(tmp_path.iterdir())
    atomic.write_file(path, Path.touch, False)
    assert list(tmp_path.iterdir()) == [path]
