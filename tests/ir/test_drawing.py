import shutil
from xml.etree import ElementTree

import pytest

from buildcache import ir
from buildcache.errors import BuildCacheError, GraphError, UsageError
from tests.support.graphs import BRANCHES, load, node, value

REGIONS = [ir.RegionMark("first", [0, 1], reused=True), ir.RegionMark("rest", [2, 3], reused=False)]
needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")


@pytest.fixture
def model():
    body = BRANCHES.replace("Neg(x)", "Mul(x, w)").replace("Relu", "Elu<alpha = 0.1>")
    model = load(body, "(float[n,2] x) => (float[2,2] y) <float[2] w = {1, 2}>")
    ir.add_control_edge(node(model, "a"), node(model, "b"))
    ir.annotate(model.graph.inputs[0], format="NC", origin_format="ND", ranges=[(1, None), (2, 2)])
    return model


def test_text_has_a_line_for_each_node(model):
    assert ir.to_text(model, REGIONS).splitlines() == [
        "# IR version 10; opsets: ai.onnx 18, local 1",
        "graph g {",
        "  input  x: float32[n,2] NC from [n,2] ND within [1..,2..2]",
        "  const  w: float32[2] = [1.0, 2.0]",
        "  -- first (reused)",
        "  a = Elu(x, alpha=0.1)",
        "  b = Mul(x, w) after a",
        "  -- rest (compiled)",
        "  c = Constant(value=bool[] True)",
        "  y: float32[2,2] = If(c)",
        "    then_branch {",
        "      p: float32[2,2] = Add(a, b)",
        "      output p: float32[2,2]",
        "    }",
        "    else_branch {",
        "      q: float32[2,2] = Abs(b)",
        "      output q: float32[2,2]",
        "    }",
        "  output y: float32[2,2]",
        "}",
    ]


def test_a_name_cannot_break_a_line_or_drive_a_terminal(model):
    value(model, "a").name = "卷积\n\x1b[31m"
    assert "  卷积\\n\\x1b[31m = Elu(" in ir.to_text(model)


def test_dot_has_coloured_regions_a_legend_and_dashed_control_edges(model, tmp_path):
    ir.draw(model, tmp_path / "g.dot", REGIONS)
    lines = (tmp_path / "g.dot").read_text().splitlines()

    def colour(label):
        [line] = [line for line in lines if f'label="{label}"' in line]
        return line.partition("fillcolor=")[2]

    assert colour("first (reused)") == colour("reused") != colour("compiled")
    assert colour("rest (compiled)") == colour("compiled")
    assert sum("dashed" in line for line in lines) == 1
    assert "legend" not in ir.to_dot(model)


@needs_graphviz
def test_text_stays_text_in_a_drawing(model, tmp_path):
    texts = ['say "hi"', "C:\\N\\", "<b>&amp;</b>", "{a|b} -> c;", "卷积 é"]
    for each, text in zip(ir.find_nodes(model), [*texts, "two\nlines"], strict=True):
        each.name = text
    ir.draw(model, tmp_path / "图 1.svg", [ir.RegionMark('"} \\', [0], reused=True)])
    drawn = {e.text for e in ElementTree.parse(tmp_path / "图 1.svg").iterfind(".//{*}text")}
    assert drawn >= {*texts, "two\\nlines", '"} \\ (reused)'}


def test_drawing_says_what_is_wrong(model, tmp_path, monkeypatch):
    with pytest.raises(UsageError, match=r"\.dot or \.svg"):
        ir.draw(model, tmp_path / "g.png")
    with pytest.raises(GraphError, match="has node 9"):
        ir.to_dot(model, [ir.RegionMark("r", [9], reused=True)])
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BuildCacheError, match="install Graphviz"):
        ir.draw(model, tmp_path / "g.svg")
    assert not list(tmp_path.iterdir())
