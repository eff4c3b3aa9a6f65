"""The tables and the exit status of the commands that use a link predictor."""

import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from kgfast.cli import app, output
from kgfast.data.names import to_string_array


def invoke_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize(
    "print_table",
    [
        lambda names: output.print_rows([{"head": name, "score": 1.0} for name in names]),
        lambda names: output.print_fields(dict.fromkeys(names, 1)),
        lambda names: output.print_relation_analysis(
            {"symmetric": [], "converse": [], "relations": {n: {"cosine": 1.0} for n in names}},
            True,
            {},
        ),
    ],
)
def test_one_long_name_does_not_widen_other_rows(print_table, capsys):
    print_table(["x" * 100_000, *(f"e{index}" for index in range(1000))])
    text = capsys.readouterr().out
    assert "x" * 100_000 in text and len(text) < 125_000
    assert len({len(line) for line in text.splitlines() if line.startswith("e")}) == 1


def test_skipped_queries_set_the_exit_status(demo_run, write, tmp_path):
    command = ["predict", demo_run.out, "--top", 1, "--queries"]
    queries = write("q.tsv", "Lyon city_in ?\nAtlantis city_in ?\nLyon city_in Spain\n")
    table, as_json, as_file = (
        invoke_command(*command, queries, *options)
        for options in ([], ["--json"], ["--out", tmp_path / "p.tsv"])
    )
    assert table.exit_code == as_json.exit_code == as_file.exit_code == 3
    assert len(json.loads(as_json.stdout)) == 2 and "head_probability" in table.stdout
    assert invoke_command(*command, tmp_path / "p.tsv").exit_code == 0


def test_missing_keeps_only_entities_without_a_value(demo_run):
    options = ["--relation", "works_at", "--side", "tail", "--top", 1, "--missing", "--json"]
    rows = json.loads(invoke_command("predict", demo_run.out, *options).stdout)
    assert len(rows) == 40 and "chef 51" in {row["head"] for row in rows}


def test_tables_show_relations_display_names(demo_run, tmp_path):
    graph = demo_run.model.graph
    display = to_string_array([name.upper() for name in graph.relations.ids.to_pylist()])
    graph = replace(graph, relations=replace(graph.relations, display=display))
    replace(demo_run.model, graph=graph).save(tmp_path)
    for command, *options in (
        ["predict", "--head", "chef 51", "--relation", "WORKS_AT"],
        ["evaluate", "--per-relation"],
        ["relations", "--per-relation"],
    ):
        assert "WORKS_AT (works_at)" in invoke_command(command, tmp_path, *options).stdout
    text = invoke_command("explain", tmp_path, "chef 51", "works_at", "Lyon Restaurant").stdout
    assert "--WORKS_AT-->" in text and "works_at" not in text
    assert "tail probability" in text and "head probability" in text


def test_inspect_shows_relation_display_names(write):
    data = write("train.tsv", "a P1 b\nb P2 a\n").parent
    write("relation_names.tsv", "P1 parent\nP2 child\n")
    assert "parent (P1): inverse of child (P2)" in invoke_command("inspect", data).stdout
    table = invoke_command("inspect", data, "--per-relation").stdout
    assert table.splitlines()[-1].startswith("child (P2)") and "relation_name" not in table
