"""Translates the Python keywords in errors and notices into the running command's flags."""

import ast
import logging
import re
import shlex
from collections.abc import Iterable
from typing import Any

# `keyword` or `keyword=value`. A span inside quotes is a user's name, formatted with repr().
_KEYWORD_SPAN = re.compile(r"(?<!['\"])`(?P<keyword>\w+)(?:=(?P<value>[^`]+))?`(?!['\"])")


class KeywordTranslator(logging.Filter):
    """Rewrites "`weighted=False`" as "--unweighted". As a filter, it rewrites log records.

    `parameters` are the command's click parameters. A span that names no option is left as it is.
    """

    def __init__(self, parameters: Iterable[Any] = ()) -> None:
        super().__init__()
        self._options = {item.name: item for item in parameters if item.param_type_name == "option"}

    def translate_message(self, message: str) -> str:
        """Returns `message` with its keyword spans rewritten as flags."""
        return _KEYWORD_SPAN.sub(self._translate_span, message)

    def filter(self, record: logging.LogRecord) -> bool:
        record.msg, record.args = self.translate_message(record.getMessage()), None
        return True

    def _translate_span(self, span: re.Match[str]) -> str:
        option = self._options.get(span["keyword"])
        if option is None:
            return span[0]
        flag: str = option.opts[0]
        if span["value"] is None:
            return flag
        try:
            value = ast.literal_eval(span["value"])
        except (SyntaxError, ValueError):  # a placeholder, as in `types=FILE`
            return f"{flag} {span['value']}"
        if value is True:
            return flag
        if value is False and option.secondary_opts:
            return str(option.secondary_opts[0])
        if value is False or value is None:
            return f"no {flag}"
        return " ".join(
            f"{flag} {shlex.quote(argument)}" for argument in _format_arguments(value, option)
        )


def _format_arguments(value: object, option: Any) -> list[str]:
    """Returns one command-line argument for each repetition of the option."""
    if isinstance(value, dict):
        return [f"{key}={item}" for key, item in value.items()]
    if isinstance(value, list | tuple):
        items = [str(item) for item in value]
        return items if option.multiple else [",".join(items)]
    return [str(value)]
