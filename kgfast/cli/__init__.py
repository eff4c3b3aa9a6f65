"""The `kgfast` command. Commands import their functions lazily, so `--help` needs no torch."""

import copy
import io
import logging
import os
import sys
from typing import Any

from typer.main import get_command

from kgfast.cli.application import app
from kgfast.cli.messages import KeywordTranslator
from kgfast.cli.output import NoticeHandler, escape_control_characters
from kgfast.errors import KgfastError
from kgfast.signals import handle_interrupts


def _run_command(group: Any) -> None:
    """After SIGINT, SIGTERM or SIGHUP, the exit status is 128 plus the signal's number."""
    with handle_interrupts() as interrupts:
        try:
            group(prog_name="kgfast")
        except SystemExit:
            if interrupts.signal_number:
                sys.exit(128 + interrupts.signal_number)
            raise


def run() -> None:
    """Runs the command in `sys.argv`. A user's error exits with one message and status 1."""
    log = logging.getLogger("kgfast")
    # Under torchrun, only rank 0 prints notices.
    log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    log.propagate = False
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names outside the locale
    if sys.argv[1:] in ([], ["--help"]):
        app.rich_markup_mode = None  # importing rich's panels would double the start-up time
    # typer would build every command, which takes longer than a small job.
    selected_app = copy.copy(app)
    matching = [
        c for c in app.registered_commands if c.callback and [c.callback.__name__] == sys.argv[1:2]
    ]
    selected_app.registered_commands = matching or app.registered_commands
    group: Any = get_command(selected_app)
    translator = KeywordTranslator(group.commands[sys.argv[1]].params if matching else ())
    handler = NoticeHandler()
    handler.addFilter(translator)
    log.handlers = [handler]
    try:
        _run_command(group)
    except (KgfastError, OSError, FloatingPointError, MemoryError, UnicodeError) as error:
        message = translator.translate_message(str(error)) or "out of memory"
        sys.exit(f"Error: {escape_control_characters(message)}")
    except RuntimeError as error:  # how torch reports a failed allocation
        if "allocate" not in str(error):
            raise
        sys.exit("Error: out of memory. A smaller dim, hidden or batch_size needs less.")
