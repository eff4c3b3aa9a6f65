import logging

import pytest
from typer.main import get_command

from kgfast.cli.application import app
from kgfast.cli.messages import KeywordTranslator

COMMANDS = get_command(app).commands


@pytest.mark.parametrize(
    ("command", "message", "expected"),
    [
        ("rwr", "Pass `weighted=True`.", "Pass --weighted."),
        ("rwr", "`weighted=False` or `header=False`", "--unweighted or --no-header"),
        ("rwr", "`exclude_seeds` needs `seeds`.", "--exclude-seeds needs --from."),
        ("rwr", 'Pass `columns="1,3,2"`.', "Pass --columns 1,3,2."),
        ("rwr", '`columns=["a b", "c"]`', "--columns 'a b,c'"),
        ("rwr", "`types=FILE`", "--types FILE"),
        ("classify", '`drop=["a", "b"]`', "--drop a --drop b"),
        ("train", '`settings={"hidden": 8}` or `dim=4`', "--set hidden=8 or --dim 4"),
        ("train", "`refit=False`", "--no-refit"),
        ("rwr", "`resume`, `graph` and `embed`", "`resume`, `graph` and `embed`"),
        ("rwr", "Unknown entity '`top`'.", "Unknown entity '`top`'."),
    ],
)
def test_translates_only_options_of_the_command(command, message, expected):
    assert KeywordTranslator(COMMANDS[command].params).translate_message(message) == expected


def test_translates_log_records():
    record = logging.makeLogRecord({"msg": "%s needs `types`.", "args": ("100%",)})
    assert KeywordTranslator(COMMANDS["rwr"].params).filter(record)
    assert record.getMessage() == "100% needs --types."
