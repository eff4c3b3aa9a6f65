from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import kgfast
from kgfast.data.names import to_string_array

FIXTURES = Path(__file__).parents[1] / "storage" / "format-1"


def parse_html(path):
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(path.read_text(encoding="utf-8"))
    return tags, texts


def test_the_report_has_every_section_and_shows_relation_names(demo_run, tmp_path):
    graph = demo_run.model.graph
    ids = graph.relations.ids.to_pylist()
    display = to_string_array(["is employed by" if name == "works_at" else None for name in ids])
    graph = replace(graph, relations=replace(graph.relations, display=display))
    path = kgfast.report(replace(demo_run.model, graph=graph), tmp_path / "r.html")
    tags, texts = parse_html(path)
    assert tags.count("svg") == 5 and f"{demo_run.test['mrr']:.3f}" in texts
    assert any("--is employed by-->" in text for text in texts)
    assert not any("works_at" in text for text in texts)
    metrics = texts[texts.index("by relation") : texts.index("Sample predictions")]
    assert {"is employed by", "speaks"} <= set(metrics)


def test_the_report_of_a_blend_lists_both_members_settings(tmp_path):
    page = "".join(parse_html(kgfast.report(FIXTURES / "blend", tmp_path / "r.html"))[1])
    assert "Paths are part of these scores." in page
    assert "vectors=complex, dim=" in page and ", length=" in page


def test_names_are_escaped_in_the_report(special_names_model, tmp_path):
    tags, texts = parse_html(kgfast.report(special_names_model, tmp_path / "r.html"))
    assert not {"script", "img", "link"} & set(tags) and "<script>alert(1)</script>" in texts
