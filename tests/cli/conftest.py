import json
import logging
import sys

import pytest

from kgfast import cli


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Runs the command in this process, and returns its standard output or its error message."""
    monkeypatch.chdir(tmp_path)
    log = logging.getLogger("kgfast")
    for attribute in ("handlers", "propagate", "level"):
        monkeypatch.setattr(log, attribute, getattr(log, attribute))

    def run_command(*arguments, fails=False):
        monkeypatch.setattr(sys, "argv", ["kgfast", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            cli.run()
        assert bool(exit_info.value.code) == fails, exit_info.value.code
        stdout = capsys.readouterr().out
        if fails:
            return exit_info.value.code
        return json.loads(stdout) if "--json" in arguments else stdout

    return run_command
