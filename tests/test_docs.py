import re
import shlex
from dataclasses import fields
from pathlib import Path

import pytest
from typer.main import get_command
from typer.testing import CliRunner

import kgfast
from kgfast.cli import app
from kgfast.data.builtin.demo import generate_demo_triples
from kgfast.models import get_model_specs

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]
for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def parse_commands(code):
    """Returns the arguments of each kgfast command in a shell script."""
    commands = (shlex.split(line, comments=True) for line in re.split(r"\n|&&", code))
    return [words[1:] for words in commands if words[:1] == ["kgfast"]]


def find_headings(page):
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    return [heading.lower() for heading in re.findall(r"(?m)^#+ (.*)", text)]


def run_commands(commands):
    for arguments in commands:
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, arguments


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=page.stem)
        for page in PAGES
        for code in find_code_blocks(page, "python")
    ],
)
def test_python_example_runs(code):
    exec(code, {})


def test_readme_commands_run():
    commands = parse_commands("".join(find_code_blocks(README, "sh")))
    assert len(commands) > 5
    rows = "".join(",".join(triple) + "\n" for triple in generate_demo_triples())
    for arguments in commands:
        name, data, *_ = arguments
        if data.endswith(".csv"):
            Path(data).write_text(rows)
        if name == "train":  # at full size, these would take most of this file's time
            arguments += (
                ["--set", "paths=20", "--set", "queries=50"]
                if "pra" in arguments
                else ["--epochs", "2"]
            )
    run_commands(commands)


@pytest.mark.parametrize("page", PAGES[1:], ids=lambda page: page.stem)
def test_page_opens_with_an_example_that_runs(page):
    _, language, code = re.match(r"(?s)(# [^\n]*)\n\n```(\w+)\n(.*?)```", page.read_text()).groups()
    if language == "sh" and "cuda" not in code:
        run_commands(parse_commands(code))


@for_each_page
def test_commands_parse_and_links_resolve(page):
    group = get_command(app)
    for name, *arguments in parse_commands("".join(find_code_blocks(page, "sh"))):
        group.commands[name].make_context(name, arguments)
    for name, anchor in re.findall(r"\]\(([^:)#]*)#?([^:)]*)\)", page.read_text()):
        headings = find_headings(page.parent / (name or page.name))
        anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
        assert not anchor or anchor in anchors


@pytest.mark.parametrize(
    ("task", "pages"),
    [
        ("link_prediction", "training models ssme paths path_gnn"),
        ("node_embedding", "embedding training ssme"),
        ("node_classification", "classification embedding"),
    ],
)
def test_every_model_and_setting_is_documented(task, pages):
    text = "".join((ROOT / f"docs/{name}.md").read_text() for name in pages.split())
    specs = get_model_specs(task)
    settings = {field.name for spec in specs.values() for field in fields(spec.settings_class)}
    names = {*specs, *settings} - {"of_vectors", "of_paths"}
    assert specs and not {name for name in names if f"`{name}`" not in text}


@pytest.mark.parametrize(("page", "module"), [("api", kgfast), ("ops", kgfast.ops)])
def test_reference_has_every_public_name(page, module):
    text = (ROOT / f"docs/{page}.md").read_text()
    assert not [name for name in module.__all__ if not re.search(rf"[`.]{name}[`(.]", text)]


@pytest.mark.parametrize(
    ("term", "page"),
    [
        ("embedding", "embedding"),
        ("link prediction", "prediction"),
        ("triple classification", "prediction"),
        ("inductive", "prediction"),
        ("node classification", "classification"),
        ("personalized pagerank", "related"),
        ("early stopping", "training"),
        ("warm start", "training"),
        ("hyperparameter search", "training"),
        ("negative sampling", "training"),
        ("learning rate", "training"),
    ],
)
def test_standard_term_has_a_heading(term, page):
    assert any(term in heading for heading in find_headings(ROOT / f"docs/{page}.md"))
