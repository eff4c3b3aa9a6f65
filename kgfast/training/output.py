"""A training command's result, and its output directory, which is checked before training."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from kgfast.errors import KgfastError
from kgfast.signals import defer_interrupts
from kgfast.storage.artifacts import StrPath
from kgfast.storage.atomic import check_output_directory, create_run_directory, read_manifest

log = logging.getLogger("kgfast")


class Artifact(Protocol):
    """A trained model or embeddings."""

    def save(self, directory: StrPath, overwrite: bool = False, /) -> None:
        """Saves the artifact atomically."""


ArtifactT = TypeVar("ArtifactT", bound=Artifact)


class OutputDirectory:
    """`out` is a directory; True for a new numbered one under runs/; None to save nothing.

    A model in `out` whose training record has this `run_id` is replaced without `overwrite`.
    """

    def __init__(
        self, out: StrPath | bool | None, overwrite: bool, run_id: str | None = None
    ) -> None:
        self._directory = None if out is None or isinstance(out, bool) else Path(out).expanduser()
        self._is_enabled = bool(self._directory or out)
        self._overwrite, self._run_id = overwrite, run_id
        self.saved_directory: Path | None = None
        if self._is_enabled:
            check_output_directory(self._directory or Path("runs", "new"), self._may_replace(True))

    def contains_path(self, path: StrPath) -> bool:
        """Returns whether `path` is the output directory or lies inside it."""
        inner = Path(path).expanduser().resolve()
        return self._directory is not None and inner.is_relative_to(self._directory.resolve())

    def _may_replace(self, is_finished: bool) -> bool:
        """An unfinished model replaces only an interrupted one of the same run."""
        training = None
        if self._run_id is not None and self._directory is not None:
            with suppress(KgfastError, OSError):
                training = read_manifest(self._directory)[0].get("training")
        if isinstance(training, dict) and training.get("run_id") == self._run_id:
            return is_finished or bool(training.get("interrupted"))
        return is_finished and self._overwrite

    def save(self, model: Artifact, description: str, is_finished: bool = True) -> Path | None:
        """Saves `model`, under runs/ if `out` has become unusable, and returns `saved_directory`.

        A signal during the save takes effect after it. `description` names `model` in the log.
        """
        if not self._is_enabled:
            return None
        directory = self._directory
        with defer_interrupts():
            if directory is not None:
                try:
                    model.save(directory, self._may_replace(is_finished))
                except KgfastError as error:  # occupied or full since training began
                    log.warning("%s Saving under runs/ instead.", error)
                    directory = None
            if directory is None:
                directory = create_run_directory()
                model.save(directory)
            self.saved_directory = directory
            log.info("Saved %s to %s", description, directory)
        return directory


@dataclass
class Result(Generic[ArtifactT]):
    """The result of a function that trains.

    Attributes:
        test: the test metrics, or None if nothing was tested.
        seconds: the duration of each stage.
        out: the directory of the saved model, or None if nothing was saved.
    """

    model: ArtifactT
    test: dict[str, Any] | None
    seconds: dict[str, float]
    out: Path | None

    def report(self) -> dict[str, Any]:
        """Returns what the command prints with --json."""
        return {"test": self.test, "seconds": self.seconds, "out": self.out and str(self.out)}
