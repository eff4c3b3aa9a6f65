"""Reads delimited text, after inferring its separator, title lines and header."""

import csv
import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from kgfast.data.readers.options import ReadOptions
from kgfast.data.readers.streams import MAX_LINE_LENGTH, open_bytes, read_lines
from kgfast.data.readers.tables.schemas import EDGES, Schema, is_header, select_schema
from kgfast.data.readers.tables.table import STRING_DICTIONARY, RawTable
from kgfast.errors import KgfastError

log = logging.getLogger("kgfast")

_SAMPLE_ROW_COUNT = 200
_MAX_TITLE_ROW_COUNT = 20
_SEPARATORS = ("\t", ",", ";", "|", " ")
# Numbers and booleans, which programs leave without quotes.
_UNQUOTED_VALUE = re.compile(r"(?i)-?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?|true|false")
# A name may start with # or %, so a comment needs a space after it, unless it is SNAP's.
_COMMENT = re.compile(r"[#%]+\s|[#%]+$|%%|#((Und|D)irected graph|Nodes:|FromNodeId)")
# Standard titles that are plausible names too.
_WEAK_TITLE = re.compile(r"(?i)\w\d?|start|end")


class _Record(NamedTuple):
    line: int
    cells: list[str]  # trimmed, and without blanks at the end
    width: int  # as written


class DelimitedFile:
    """Infers the layout from a sample of rows. `_parse_records` defines the format, and where
    every row has one width, pyarrow reads it faster."""

    def __init__(self, path: Path, schemas: Sequence[Schema], options: ReadOptions) -> None:
        self.path, self.schemas, self.options = path, schemas, options
        self.comments: list[str] = []
        if any(schema.allows_comments for schema in schemas):
            lines = read_lines(path, options.encoding)
            self.comments = list(itertools.takewhile(_COMMENT.match, lines))
        self._find_layout()
        if self.comments and self._are_comments_data():
            self.comments = []
            self._find_layout()

    def _are_comments_data(self) -> bool:
        """Edge lists start with lines such as "# Nodes: 7", but so may a triple's head."""
        if self.header or self.width < 3 or self.separator == " ":
            return False
        first_cells = next(self._parse_data_records()).cells
        return not _UNQUOTED_VALUE.fullmatch(first_cells[-1]) and all(
            len(line.split(self.separator)) == self.width for line in self.comments
        )

    def _find_layout(self) -> None:
        self.schema = min(self.schemas, key=len)  # until the width is known
        self.quoted_tabs = False
        self.separator, sample = self._find_separator()
        if self.separator == "\t" and _is_all_quoted(sample):
            self.quoted_tabs = True
            sample = self._read_sample(self.separator)
        self.header = self._find_header(sample)
        self.skipped_lines = self.header.line if self.header else self._count_title_lines(sample)
        data = [record for record in sample if record.line > self.skipped_lines]
        if self.header and data and all(len(r.cells) == self.header.width for r in data):
            self.header.cells.extend([""] * (self.header.width - len(self.header.cells)))
        self.written_width = data[0].width if data else 0
        self.width = len(self.header.cells) if self.header else self._find_modal_width(data)
        self.full_width = self.header.width if self.header else self.written_width
        first = self.header or next(r for r in data if self._get_width(r) == self.width)
        self.first_line = first.line
        self.titles = self.header.cells if self.header else []
        self.schema = select_schema(self.titles, self.width, self.schemas)

    def _count_title_lines(self, sample: list[_Record]) -> int:
        """Returns the number of lines above a graph's first row. A single cell is never an edge."""
        titles = list(itertools.takewhile(lambda record: len(record.cells) == 1, sample))
        if EDGES not in self.schemas or not 0 < len(titles) < len(sample) / 2:
            return len(self.comments)
        log.info("%s: skipped the title that ends on line %d.", self.path, titles[-1].line)
        return titles[-1].line

    def read_table(self) -> RawTable:
        """Reads all the rows below the header."""
        location, columns = self._format_location(self.first_line), self._read_columns()
        return RawTable(
            str(self.path), columns, self.titles, location, self._locate_row, self.comments
        )

    def _read_columns(self) -> list[pa.Array | pa.ChunkedArray]:
        """Returns all the columns. They may hold blank rows."""
        # Runs of spaces make empty cells in pyarrow, which `_is_misparsed` then finds.
        is_regular = self.separator != " " or self.written_width == self.width
        if is_regular and self.width <= self.written_width <= self.full_width:
            try:
                columns = self._read_with_pyarrow()
            except (pa.ArrowInvalid, UnicodeError):
                pass  # the loop below reads ragged rows, or names the line that is wrong
            else:
                titled, surplus = columns[: self.width], columns[self.width :]
                if not any(map(_has_text, surplus)) and not self._is_misparsed(titled):
                    return titled
        batches = []
        rows = map(self._pad_record, self._parse_data_records())
        while batch := list(itertools.islice(rows, 65536)):
            batches.append(
                [pa.array(cells, pa.large_string()) for cells in zip(*batch, strict=True)]
            )
        return [
            pa.chunked_array([batch[i] for batch in batches], pa.large_string())
            for i in range(self.width)
        ]

    def _locate_row(self, row: int) -> str:
        """Names the line of a row, counting the data rows that are not blank from 0."""
        return self._format_location(
            next(itertools.islice(self._parse_data_records(), row, None)).line
        )

    def _format_location(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def _parse_data_records(self) -> Iterator[_Record]:
        return (r for r in self._parse_records(self.separator) if r.line > self.skipped_lines)

    def _pad_record(self, record: _Record) -> list[str]:
        missing = self.width - len(record.cells)
        needed = 0 if self.schema.allows_blanks else min(self.width, len(self.schema))
        # A stray separator can push a row's cells into an unused column that is mostly blank.
        shifted = missing == 0 and self.width > len(self.schema) and record.width > self.full_width
        if missing < 0 or record.width < needed or shifted:
            raise KgfastError(
                f"{self._format_location(record.line)}: found {record.width} field(s) separated by "
                f"{self.separator!r}, expected {self.width}: {record.cells!r:.200}"
            )
        return record.cells + [""] * missing

    def _uses_quotes(self, separator: str) -> bool:
        return separator != "\t" or self.quoted_tabs

    def _is_misparsed(self, columns: list[pa.ChunkedArray]) -> bool:
        """pyarrow lets a stray quote swallow rows, and reads `, "a"` with its quotes."""
        suspect = '\n|\r|^\\s+"' + ("|^$|\t" if self.separator == " " else "")
        return self._uses_quotes(self.separator) and any(_has_text(c, suspect) for c in columns)

    def _read_with_pyarrow(self) -> list[pa.ChunkedArray]:
        names = [str(i) for i in range(self.written_width)]
        return pyarrow.csv.read_csv(
            open_bytes(self.path),
            pyarrow.csv.ReadOptions(
                column_names=names,
                skip_rows=self.skipped_lines,
                encoding=self.options.encoding,
                block_size=4 * MAX_LINE_LENGTH,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.separator,
                quote_char='"' if self._uses_quotes(self.separator) else False,
                newlines_in_values=self._uses_quotes(self.separator),
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, STRING_DICTIONARY)),
        ).columns

    def _is_header(self, record: _Record) -> bool:
        return is_header(record.cells, self.schemas, self.options)

    def _parse_records(self, separator: str, strict: bool = True) -> Iterator[_Record]:
        quoting: Any = csv.QUOTE_MINIMAL if self._uses_quotes(separator) else csv.QUOTE_NONE
        # The extra line exposes a quote that the last line leaves open.
        lines: Iterator[str] = itertools.chain(
            ["\n"] * len(self.comments),
            itertools.islice(
                read_lines(self.path, self.options.encoding), len(self.comments), None
            ),
            ["\n"],
        )
        if separator == " ":
            lines = (line.replace("\t", " ").strip() for line in lines)
        # Where fields may span lines, only the csv module's own check finds a stray quote.
        may_span_lines = self.schema.allows_line_breaks and separator != " "
        reader = csv.reader(
            lines,
            delimiter=separator,
            quoting=quoting,
            skipinitialspace=True,
            strict=strict and may_span_lines,
        )
        line = 1
        try:
            for row in reader:
                if strict and not may_span_lines and reader.line_num > line:
                    raise KgfastError(
                        f"{self._format_location(line)}: a quote is not closed on this line."
                    )
                cells = [cell.strip() for cell in row]
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    yield _Record(line, cells, len(row))
                line = reader.line_num + 1
        except (csv.Error, UnicodeError) as error:
            if strict or isinstance(error, UnicodeError):
                hint = " Check its quotes." if strict and may_span_lines else ""
                raise KgfastError(f"{self._format_location(line)}: {error}.{hint}") from error

    def _read_sample(self, separator: str) -> list[_Record]:
        sample = list(
            itertools.islice(self._parse_records(separator, strict=False), _SAMPLE_ROW_COUNT)
        )
        if not sample:
            raise KgfastError(f"{self.path} is empty.")
        return sample

    def _get_width(self, record: _Record) -> int:
        """Blanks at the end count only up to the schema's width."""
        return max(len(record.cells), min(record.width, len(self.schema)))

    def _find_modal_width(self, sample: list[_Record]) -> int:
        widths = Counter(map(self._get_width, sample))
        return max(widths, key=lambda width: (widths[width], width == len(self.schema)))

    def _find_separator(self) -> tuple[str, list[_Record]]:
        """Returns the separator, and the sample of rows as it splits them."""
        if requested := self.options.separator:
            requested = {"tab": "\t", "\\t": "\t", "space": " "}.get(requested, requested)
            if len(requested) != 1 or not requested.isascii() or requested in '"\r\n':
                raise KgfastError(f"`separator` must be one character, not {requested!r}.")
            return requested, self._read_sample(requested)
        scores = {}
        for separator in _SEPARATORS:
            sample = self._read_sample(separator)
            width = self._find_modal_width(sample)
            # Testing every sampled row for a header is slow, so plain TSV returns before that.
            if separator == "\t" and (width > 1 or any(map(self._is_header, sample))):
                return separator, sample  # tabs are never part of a name
            widths = list(map(self._get_width, sample))
            has_header = any(map(self._is_header, sample))
            is_usable = has_header or width >= len(self.schema)
            fraction = widths.count(width) / len(widths)
            scores[separator] = (has_header, is_usable, width > 1, fraction, separator != " ")
        best, *others = (s for s in scores if scores[s] == max(scores.values()))
        if others and scores[best][1]:
            raise KgfastError(
                f"{self.path}: both {best!r} and {others[0]!r} could separate its columns. "
                "Choose with `separator`."
            )
        return best, self._read_sample(best)

    def _find_header(self, sample: list[_Record]) -> _Record | None:
        if self.options.header is False:
            return None
        # SSSOM has a long block of metadata above its header, with # on each line.
        comments = list(itertools.takewhile(lambda r: r.cells[0].startswith("#"), sample))
        for row, record in enumerate(sample[: len(comments) + _MAX_TITLE_ROW_COUNT]):
            if not self._is_header(record):
                continue
            if self.options.header is None and not self.options.requested_titles:
                if self._is_data_with_title_names(record, sample):
                    continue
                for above in (r for r in sample[:row] if len(r.cells) == len(record.cells)):
                    raise KgfastError(
                        f"{self._format_location(record.line)} looks like a header, and line "
                        f"{above.line} above it like data. Skip what is above with `header=True`, "
                        "or keep both with `header=False`."
                    )
            if row:
                log.info(
                    "%s: skipped the title above the header on line %d.", self.path, record.line
                )
            return record
        if self.options.header:
            width = self._find_modal_width(sample)
            return next((record for record in sample if len(record.cells) >= width), sample[0])
        return None

    def _is_data_with_title_names(self, record: _Record, sample: list[_Record]) -> bool:
        """In a graph, a row such as "e1 r e2" is data if other rows use its cells as names."""
        if self.schema.roles[0] not in ("head", "source"):
            return False
        names = {cell for other in sample if other.cells != record.cells for cell in other.cells}
        reused = [cell for cell in record.cells if cell and cell in names]
        is_weak = len(list(filter(_WEAK_TITLE.fullmatch, record.cells))) >= min(
            3, len(record.cells)
        )
        if is_weak and len(reused) > 1:
            return True
        if len(reused) == len(record.cells) or (is_weak and reused):
            raise KgfastError(
                f"{self._format_location(record.line)} could be a header or data: other rows have "
                f"{reused[0]!r} as a name. Pass `header=True` or `header=False`."
            )
        return False


def _is_all_quoted(sample: list[_Record]) -> bool:
    """A quote in tab-separated text is part of a name, unless a program quoted every name."""
    cells = [cell for record in sample if len(record.cells) > 1 for cell in record.cells if cell]
    quoted = [len(cell) > 1 and cell[0] == cell[-1] == '"' for cell in cells]
    is_value = [bool(_UNQUOTED_VALUE.fullmatch(cell)) for cell in cells]
    return any(quoted) and all(map(max, quoted, is_value))


def _has_text(column: pa.ChunkedArray, pattern: str = r"\S") -> bool:
    matches = (pc.match_substring_regex(chunk.dictionary, pattern) for chunk in column.chunks)
    return any(pc.any(match).as_py() for match in matches)
