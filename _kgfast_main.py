"""The `kgfast` command's entry point."""

import importlib.util
import sys


def main() -> None:
    # `import kgfast` loads torch to register the ops, which `--help` should not wait for. Putting
    # the package in place without running it leaves each command to import what it needs.
    spec = importlib.util.find_spec("kgfast")
    assert spec is not None
    sys.modules.setdefault("kgfast", importlib.util.module_from_spec(spec))

    from kgfast.cli import run

    run()
