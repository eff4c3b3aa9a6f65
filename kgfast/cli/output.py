"""Plain tables. Names are printed whole, and never read as markup or terminal codes."""

import json
import logging
import math
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from rich.cells import cell_len

from kgfast.inference.formatting import format_triple

Report = dict[str, Any]

_METRICS = ("mrr", "hits@1", "hits@3", "hits@10", "mean_rank", "triples")
# A cell that is wider than both limits overflows its column, and other rows are not padded to it.
_MAX_ALIGNED_WIDTH, _MAX_WIDTH_TO_MEAN = 120, 4


def escape_control_characters(text: str) -> str:
    """Returns `text` with terminal control characters written as Python escapes."""
    if text.isprintable():
        return text
    return re.sub("[\0-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


class NoticeHandler(logging.Handler):
    """Looks up standard error each time, because a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(escape_control_characters(record.getMessage()), file=sys.stderr)


def print_result(
    result: Any, as_json: bool, print_text: Callable[..., None], *arguments: Any
) -> None:
    """Prints `result` as JSON, or else calls `print_text(result, *arguments)`."""
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        print_text(result, *arguments)


def _format_cell(value: Any, float_format: str) -> str:
    if isinstance(value, str):
        return escape_control_characters(value)
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return "" if math.isnan(value) else format(value, float_format)
    return f"{value:,}" if isinstance(value, int) else escape_control_characters(str(value))


def _format_column(values: Sequence[Any], float_format: str) -> list[str]:
    """Pads cells to one terminal width, with numbers to the right. The padding stays in proportion
    to the text, however wide one cell is."""
    cells = [_format_cell(value, float_format) for value in values]
    pad = str.rjust if any(isinstance(value, int | float) for value in values) else str.ljust
    widths = list(map(len if all(map(str.isascii, cells)) else cell_len, cells))
    limit = max(_MAX_ALIGNED_WIDTH, _MAX_WIDTH_TO_MEAN * sum(widths) / len(widths))
    widest = max(width for width in widths if width <= limit)
    return [
        pad(cell, len(cell) + widest - width) for cell, width in zip(cells, widths, strict=True)
    ]


def _print_table(rows: Iterable[Sequence[Any]], float_format: str = ".4f") -> None:
    """rich's tables cut or wrap long names, and take seconds for a file of queries."""
    columns = (_format_column(values, float_format) for values in zip(*rows, strict=True))
    print("\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True)))


def _print_keyed_table(title: str, records: Report, keys: Sequence[str] | None = None) -> None:
    keys = keys or list(next(iter(records.values())))
    body = ([name, *(record.get(key, "") for key in keys)] for name, record in records.items())
    _print_table([[title, *keys], *body])


def _label_relations(records: Report) -> Report:
    """Moves each record's "relation_name", if it has one, into its key."""
    return {
        _format_label(relation, record.get("relation_name")): {
            key: value for key, value in record.items() if key != "relation_name"
        }
        for relation, record in records.items()
    }


def _format_label(identifier: Any, display_name: str | None) -> Any:
    return f"{display_name} ({identifier})" if display_name else identifier


def print_fields(report: Report) -> None:
    """Prints a line for each key and its value."""
    _print_table((key, ", ".join(v) if isinstance(v, list) else v) for key, v in report.items())


def print_link_metrics(report: Report, per_relation: bool = False) -> None:
    """Prints the report of `train`, `update` or `evaluate`."""
    if test := report["test"]:
        rows = {"all": test} | {f"{side}s": part for side, part in test["sides"].items()}
        rows |= {f"{name} relations": part for name, part in test["relation_classes"].items()}
        if "relation_prediction" in test:
            rows["relation prediction"] = test["relation_prediction"]
        _print_keyed_table("test", rows, _METRICS)
        if per_relation:
            print()
            _print_keyed_table("relation", _label_relations(test["relations"]), _METRICS)
        if test.get("outside"):
            print(f"Test answers that --candidates rules out, ranked last: {test['outside']}")
        if calibration := test.get("calibration"):
            keys = {"error": "calibration error", "accuracy": "accuracy", "f1": "F1"}
            metrics = (
                f"{title} {calibration[key]:.4f}"
                for key, title in keys.items()
                if key in calibration
            )
            print(f"{', '.join(metrics)}, at a base rate of {calibration['base_rate']:.3g}")
        if test["unseen"]:
            print(f"Triples with a name that training never saw, ranked as ties: {test['unseen']}")
    _print_timings(report)


def _print_timings(report: Report) -> None:
    print(", ".join(f"{task} {seconds:.1f} s" for task, seconds in report["seconds"].items()))


def print_rows(rows: list[Report], float_format: str = ".4f") -> None:
    """Prints result rows. A display name shares a cell with its id. The row with the most keys
    decides the columns."""
    keys = [key for key in max(rows, key=len, default=()) if not key.endswith("_name")]
    name_keys = [(key, f"{key}_name") for key in keys]
    body = ([_format_label(row.get(key), row.get(name)) for key, name in name_keys] for row in rows)
    _print_table([keys or ["No results."], *body], float_format)


def print_explanation(report: Report) -> None:
    """Prints the report of `explain`."""
    probability = report.get("probability")
    suffix = "" if probability is None else f": probability {probability:.4f}"
    print(escape_control_characters(format_triple(report)) + suffix)
    if not any(side["paths"] for side in report["sides"].values()):
        print("No learned path supports this triple.")
    elif report["trained_on"]:
        print("The model was trained on this triple. Paths that avoid it can only corroborate it.")
    elif not report["paths_made_score"]:
        print(
            "The score comes from embeddings. Paths did not make it, and can only corroborate it."
        )
    elif report["parts"].keys() - {"paths", "experts", "profile"}:
        print("These paths made the paths' score, which is blended with the other scores.")
    else:
        print("These paths made the score.")
    for name, side in report["sides"].items():
        terms = ", ".join(f"{source} {term:+.3f}" for source, term in side["parts"].items())
        heading = f"\n{name} score {side['score']:.4f}" + (f" ({terms})" if terms else "")
        if (probability := report.get(f"{name}_probability")) is not None:
            heading += f", {name} probability {probability:.4f}"
        print(heading)
        for path in side["paths"]:
            steps = ", ".join(path.get("path_names", path["path"]))
            print(f"{path['contribution']:+.3f}  {escape_control_characters(steps)}")
            for triple in dict.fromkeys(map(format_triple, path["facts"])):
                print(f"        {escape_control_characters(triple)}")


def print_retrieval(report: Report) -> None:
    """Prints the report of `retrieve`."""
    if paths := report.get("paths"):
        print_rows([row | {"path": ", ".join(row["path"])} for row in paths])
    if test := report["test"]:
        print(f"MAP {test['map']:.4f}, MRR {test['mrr']:.4f}, on {test['queries']:,} test queries")
    if "answers" in report:
        print_rows(report["answers"])
    _print_timings(report)


def print_class_predictions(rows: list[Report]) -> None:
    """Prints rows of `Classifier.table`, without the per-class probabilities."""
    keys = ("entity", "entity_name", "class", "probability")
    no_evidence = {"class": "(no evidence)", "probability": math.nan}
    print_rows(
        [
            {key: row.get(key) for key in keys} | ({} if row["evidence"] else no_evidence)
            for row in rows
        ]
    )


def print_classification(report: Report) -> None:
    """Prints the report of `classify`."""
    if test := report["test"]:
        _print_keyed_table("class", test["classes"])
        runs = f" ± {test['accuracy_sd']:.4f} over {n} runs" if (n := len(test["runs"])) > 1 else ""
        print(f"accuracy {test['accuracy']:.4f}{runs}, on {test['entities']:,} entities")
        if test["no_evidence"]:
            print(f"Entities with no evidence, counted as wrong: {test['no_evidence']:,}")
    if rows := report["predictions"]:
        print(f"\n{len(rows)} of {report['unlabelled']:,} unlabelled entities:")
        print_class_predictions(rows)
    _print_timings(report)


def print_embedding(report: Report) -> None:
    """Prints the report of `embed`."""
    if report["test"]:
        _print_keyed_table("labelled", report["test"]["labelled"])
    if "nearest" in report:
        print_rows(report["nearest"])
    _print_timings(report)


def print_relation_analysis(
    report: Report, per_relation: bool, relation_names: Mapping[str, str]
) -> None:
    """Prints the report of `relations`. `relation_names` maps ids to display names."""

    def format_relation(relation: str) -> str:
        return escape_control_characters(_format_label(relation, relation_names.get(relation)))

    for name in report["symmetric"]:
        print(f"symmetric: {format_relation(name)}")
    for pair in report["converse"]:
        print(f"converse: {' and '.join(map(format_relation, pair))}")
    if not report["symmetric"] and not report["converse"]:
        print("No symmetric relations or converse pairs found.")
    for size, fraction in report.get("overlap", {}).items():
        print(f"overlap of the {size} most similar pairs: {fraction:.3f}")
    if per_relation:
        print()
        records = {format_relation(name): row for name, row in report["relations"].items()}
        _print_keyed_table("relation", records)


def print_inspection(report: Report, per_relation: bool) -> None:
    """Prints the report of `inspect`."""
    print_fields(
        {key: value for key, value in report.items() if isinstance(value, int)} | report["splits"]
    )
    print()
    _print_keyed_table("triples", {"per entity": report["degrees"]})
    relations = _label_relations(report["per_relation"])
    labels = dict(zip(report["per_relation"], relations, strict=True))
    for label, row in relations.items():
        row.update({key: labels.get(row[key]) for key in ("inverse", "duplicate_of")})
        notes = [f"mirrored in {row['mirrored']:.0%} of its triples"] * (row["mirrored"] >= 0.5)
        notes += [
            f"{key.replace('_of', '')} of {row[key]}"
            for key in ("inverse", "duplicate_of")
            if row[key]
        ]
        if notes and not per_relation:
            print(escape_control_characters(f"{label}: {', '.join(notes)}"))
    if leaks := report["leaks"]:
        print()
        _print_keyed_table("leaks", leaks, list(max(leaks.values(), key=len)))
    if per_relation:
        print()
        _print_keyed_table("relation", relations)
