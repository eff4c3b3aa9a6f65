import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command

import kgfast
from kgfast import cli
from kgfast.models import get_model_specs
from kgfast.ops.backends.cuda import get_cuda_unavailable_reason

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-c", "from _kgfast_main import main; main()"]


def test_train_evaluate_and_predict(run_command, device):
    options = ("--device", device, "--threads", 1, "--seed", 3, "--json")
    trained = run_command("train", "demo", "--epochs", 2, "--set", "hidden=8", *options)
    assert {"mrr", "mean_rank", "hits@1", "hits@3", "hits@10", "triples"} <= trained["test"].keys()
    assert trained["seconds"].keys() == {"train", "evaluate", "refit"}
    evaluated = run_command("evaluate", "runs/1", "demo", *options)
    assert evaluated["test"] == trained["test"] and list(evaluated["seconds"]) == ["evaluate"]
    rows = run_command(
        "predict", "runs/1", "--head", "Lyon", "--relation", "city_in", "--top", 4, *options
    )
    assert [list(row) for row in rows] == [["head", "relation", "tail", "score", "probability"]] * 4
    assert rows == sorted(rows, key=lambda row: -row["score"])
    assert run_command("train", "demo", "--epochs", 1, "--json")["out"] == "runs/2"


def test_tables(run_command, demo_run):
    assert "speaks" in run_command("evaluate", demo_run.out, "--per-relation")
    assert "overlap" in run_command(
        "relations", demo_run.out, "--compare", demo_run.out, "--per-relation"
    )
    assert "n:1" in run_command("inspect", "demo", "--per-relation")
    assert "baseline" in run_command("info")
    assert "at least two" in run_command("predict", demo_run.out, "--head", "Lyon", fails=True)


def test_names_are_not_interpreted_as_markup(run_command, write):
    data = write("facts.tsv", "[bold]a r \x1b[2Jb\n")
    run_command("train", data, "--epochs", 1, "--out", "model")
    table = run_command(
        "predict", "model", "--head", "[bold]a", "--relation", "r", "--include-known"
    )
    assert "[bold]a" in table and r"\x1b[2Jb" in table and "\x1b" not in table


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "missing.tsv"], "missing.tsv is not a file"),
        (["train", "demo", "--set", "dim"], "KEY=VALUE"),
        (["train", "demo", "--out", "/dev/null/model"], "Cannot save"),
        (["inspect", "."], "no train file"),
        (["evaluate", ".", "demo"], "not a saved model"),
        (["embed", "demo", "--model", "word2vec"], "Choices: deepwalk, node2vec"),
    ],
)
def test_invalid_input_exits_with_one_message(run_command, arguments, message, tmp_path):
    assert message in run_command(*arguments, fails=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(get_cuda_unavailable_reason() is None, reason="CUDA works here")
def test_reports_why_cuda_is_unavailable(run_command):
    assert get_cuda_unavailable_reason() in run_command("info", "--json")["cuda"]
    assert get_cuda_unavailable_reason() in run_command(
        "train", "demo", "--device", "cuda", fails=True
    )


def test_help_needs_no_torch():
    blocked = [*COMMAND[:2], "import sys; sys.modules['torch'] = None; " + COMMAND[2], "--help"]
    assert "predict" in subprocess.check_output(blocked, text=True, cwd=ROOT)


def test_a_new_process_gives_the_same_score(demo_run):
    query = {"head": "Lyon", "relation": "city_in", "tail": "Kenya"}
    flags = [f"--{role}={name}" for role, name in query.items()]
    printed = subprocess.check_output(
        [*COMMAND, "predict", demo_run.out, *flags, "--json"], cwd=ROOT
    )
    assert json.loads(printed) == kgfast.predict(demo_run.model, **query)


def test_ctrl_c_saves_a_model(tmp_path):
    arguments = ["train", "demo", "--epochs=1000000", "--set=patience=0", "--out", tmp_path]
    with subprocess.Popen(
        [*COMMAND, *arguments],
        stderr=subprocess.PIPE,
        text=True,
        cwd=ROOT,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        next(line for line in process.stderr if line.startswith("epoch"))
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert kgfast.load(tmp_path).training["interrupted"]


def test_embed_nearest_and_export(run_command, write, tmp_path):
    ring = write("ring.tsv", "".join(f"n{i} n{(i + 1) % 12}\n" for i in range(12)))
    labels = write("labels.tsv", "".join(f"n{i} g{i // 6}\n" for i in range(12)))
    report = run_command("embed", ring, "--labels", labels, "--nearest", "n3", "--dim", 8, "--json")
    expected = kgfast.embed(ring, labels=labels, dim=8, progress=False)
    assert report["test"] == expected.test and list(report["seconds"]) == ["train", "evaluate"]
    assert report["nearest"] == run_command("nearest", "runs/1", "n3", "--json")
    assert "50%" in run_command(
        "embed", ring, "--labels", labels, "--model", "node2vec", "--q", 0.125
    )
    assert kgfast.load_vectors("runs/2").settings["q"] == 0.125
    run_command("export", "runs/1", "vectors.txt")
    assert (tmp_path / "vectors.txt").read_text().startswith("12 8\n")
    assert "made by `embed`" in run_command("evaluate", "runs/1", fails=True)


def test_rwr(run_command, write):
    edges = write("edges.tsv", "a b 0.5\nb c 2\nc a 1.5\n")
    assert "--weighted" in run_command("rwr", edges, fails=True)
    rows = run_command("rwr", edges, "--weighted", "--from", "a", "b", "--top", 2, "--json")
    assert rows == kgfast.rwr(edges, ["a", "b"], weighted=True, top=2)
    assert rows == run_command(
        "rwr", "--from", "a", edges, "--from", "b", "--weighted", "--top", 2, "--json"
    )
    assert [list(row) for row in rows] == [["entity", "score"]] * 2
    assert "Lyon" in run_command("rwr", "demo", "--from", "Lyon", "--relation-weight", "speaks=0")


def test_several_input_files(run_command, write):
    first, second = write("1.tsv", "a r b\n"), write("2.tsv", "b r c\n")
    write("c", "a seed may be a file's name too")
    assert run_command("inspect", first, second, "--json")["triples"] == 2
    expected = kgfast.rwr([first, second], ["a", "c"])
    assert run_command("rwr", first, second, "--from", "a", "c", "--json") == expected
    assert run_command("rwr", "?.tsv", "--from", "a", "c", "--json") == expected
    run_command("train", first, second, "--epochs", 1, "--dim", 4, "--out", "model")
    new_files = write("new/1.tsv", "c r a\n"), write("new/2.tsv", "b r a\n")
    assert run_command("evaluate", "model", *new_files, "--json")["test"]["triples"] == 2
    run_command("update", "model", *new_files, "--epochs", 1, "--out", "updated")
    assert len(kgfast.load("updated").graph.get_all_triples()) == 4
    assert "answers" in run_command(
        "retrieve", first, second, "--answers", "r", "--from", "a", "b", "--json"
    )


def test_classify_and_classes(run_command, write, tmp_path):
    # Each of 30 people is linked to the hub of a team. Three test labels name the wrong team.
    graph = write("graph.tsv", "".join(f"p{i} in hub{i % 2}\n" for i in range(30)))
    labels = write("known.tsv", "".join(f"p{i} team{i % 2}\n" for i in range(6)))
    test = write("held.tsv", "".join(f"p{i} team{(i + (i < 9)) % 2}\n" for i in range(6, 18)))
    options = (graph, "--labels", labels, "--test", test, "--runs", 2)
    report = run_command("classify", *options, "--predictions", "all.csv", "--json")
    assert report["test"]["runs"] == [0.75, 0.75] and report["test"]["entities"] == 12
    rows = run_command("classes", "runs/1", "--json")
    assert rows[:10] == report["predictions"]
    assert len(rows) == len((tmp_path / "all.csv").read_text().splitlines()) - 1 == 14
    assert "accuracy 0.7500 ± 0.0000 over 2 runs, on 12 entities" in run_command(
        "classify", *options
    )
    table = run_command("classes", "runs/1", "p29", "--graph", graph)
    assert table.splitlines()[1].split()[:2] == ["p29", "team1"]
    assert "--overwrite" in run_command(
        "classify", *options, "--predictions", "all.csv", fails=True
    )


@pytest.mark.parametrize(
    ("command", "task"),
    [("classify", "node_classification"), ("embed", "node_embedding"), ("retrieve", "retrieval")],
)
def test_help_lists_the_registered_models(command, task):
    (option,) = (x for x in get_command(cli.app).commands[command].params if x.name == "model")
    assert set(re.findall(r"[\w-]+", option.help)) - {"or"} == get_model_specs(task).keys()


def test_flags_override_set_and_update_keeps_the_other_settings(run_command):
    run_command("train", "demo", "--model", "transe", "--set", "dim=4", "--dim", 6, "--epochs", 1)
    assert kgfast.load("runs/1").network.settings.dim == 6
    Path("new.tsv").write_text("Ann\tworks_at\tLyon Restaurant\n")
    run_command("update", "runs/1", "new.tsv", "--epochs", 1, "--lr", 0.02)
    settings = kgfast.load("runs/2").network.settings
    assert (settings.dim, settings.lr) == (6, 0.02)
