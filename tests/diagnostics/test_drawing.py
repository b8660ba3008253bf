import itertools
import json
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from explained_models import HOSTILE, chain, hostile, looping, perceptron
from hypothesis import given
from hypothesis import strategies as st

import tensorkiln as tk
from tensorkiln.graph import Graph
from tensorkiln.graph.drawing.columns import typeset
from tensorkiln.graph.drawing.layout import MAX_SPAN, arrange
from tensorkiln.graph.printer import printable


def labels(svg):
    return [it.text for it in ElementTree.fromstring(svg).findall(".//{*}tspan[1]")]


def by_graphviz(graph):
    if not shutil.which("dot"):
        pytest.skip("Graphviz is not installed")
    done = subprocess.run(["dot", "-Tjson"], input=graph.to_dot().encode(), capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    return json.loads(done.stdout)


def test_a_notebook_is_given_every_node():
    picture = tk.load(perceptron())._repr_svg_()
    assert labels(picture) == ["x", "MatMul", "Add", "Relu", "MatMul", "Softmax", "y"]


def test_nested_graphs_are_drawn_inside_their_node():
    root = ElementTree.fromstring(tk.load(looping()).to_svg())
    loop = root.find(".//*[@class='scope']")
    assert {"Loop", "Switch", "Exp", "Tanh"} <= {it.text for it in loop.findall(".//{*}tspan")}


def test_an_empty_graph_is_drawn():
    assert labels(Graph().to_svg()) == []


def test_names_stay_text():
    root = ElementTree.fromstring(tk.load(hostile()).to_svg())
    tags = {it.tag.partition("}")[2] for it in root.iter()}
    assert tags == {"svg", "g", "rect", "path", "text", "tspan", "title"}
    assert printable(HOSTILE) in "".join(root.itertext())


def test_graphviz_reads_the_dot():
    drawn = by_graphviz(tk.load(perceptron()))
    assert (len(drawn["objects"]), len(drawn["edges"])) == (7, 6)
    assert by_graphviz(tk.load(looping()))["_subgraph_cnt"] == 4


def test_graphviz_shows_a_name_as_it_is():
    first = by_graphviz(tk.load(hostile()))["objects"][0]
    assert next(it["text"] for it in first["_ldraw_"] if "text" in it) == printable(f"in {HOSTILE}")


def test_a_deep_graph_needs_no_recursion():
    assert len(labels(tk.load(chain(1500)).to_svg())) == 1502


@st.composite
def graphs(draw):
    extents = draw(st.lists(st.tuples(st.integers(20, 200), st.integers(20, 300)), max_size=30))
    pairs = list(itertools.combinations(range(len(extents)), 2))
    return extents, draw(st.lists(st.sampled_from(pairs), unique=True)) if pairs else []


@given(graphs(), st.sampled_from([None, 2]))
def test_boxes_lie_apart_on_the_sheet_and_edges_lead_on(graph, aspect):
    extents, edges = graph
    sheet = typeset(arrange(extents, edges, 10).ranks, 20, aspect)
    boxes = [(*sheet.corners[number], *extent) for number, extent in enumerate(extents)]
    for x, y, width, height in boxes:
        assert -1 < x < sheet.width - width + 1
        assert -1 < y < sheet.height - height + 1
    for (x, y, width, height), (u, v, across, down) in itertools.combinations(boxes, 2):
        assert x + width < u or u + across < x or y + height < v or v + down < y
    for (x, y, width, height), (u, v, _, _) in ((boxes[a], boxes[b]) for a, b in edges):
        assert v > y + height or (aspect and u > x + width)


def test_a_wide_graph_is_not_drawn_as_a_line():
    fan = [(0, reader) for reader in range(1, 400)]
    ranks = arrange([(50, 20)] * 400, fan, 10).ranks
    assert max(sum(slot.vertex is not None for slot in rank) for rank in ranks) == 20


def test_long_edges_cost_no_lanes():
    """As in a gradient, where the first values are read last."""
    count = 2000
    edges = [
        *itertools.pairwise(range(count)),
        *((n, count - 1 - n) for n in range(count // 2 - 1)),
    ]
    ranking = arrange([(50, 20)] * count, edges, 10)
    assert len(ranking.far) > count // 2 - MAX_SPAN
    assert sum(map(len, ranking.ranks)) < count + MAX_SPAN**2
