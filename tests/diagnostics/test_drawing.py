import itertools
import json
import shutil
import subprocess
from collections import Counter
from xml.etree import ElementTree

import pytest
from explained_models import HOSTILE, chain, hostile, looping, perceptron
from hypothesis import assume, given
from hypothesis import strategies as st

import tensorkiln as tk
from tensorkiln.graph import Graph
from tensorkiln.graph.drawing.layout import MAX_SPAN, arrange, lay_out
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
def test_boxes_stay_in_bounds_without_overlap_and_edges_lead_forward(graph, aspect):
    extents, edges = graph
    layout = lay_out(arrange(extents, edges, 10).ranks, 20, aspect)
    boxes = [(*layout.corners[number], *extent) for number, extent in enumerate(extents)]
    for x, y, width, height in boxes:
        assert -1 < x < layout.width - width + 1
        assert -1 < y < layout.height - height + 1
    for (x, y, width, height), (u, v, across, down) in itertools.combinations(boxes, 2):
        assert x + width < u or u + across < x or y + height < v or v + down < y
    for (x, y, width, height), (u, v, _, _) in ((boxes[a], boxes[b]) for a, b in edges):
        assert v > y + height or (aspect and u > x + width)


def ranks_of(count, edges):
    rows = enumerate(arrange([(50, 20)] * count, edges, 10).ranks)
    return {it.vertex: rank for rank, row in rows for it in row if it.vertex is not None}


@given(graphs())
def test_a_source_is_just_above_its_first_reader(graph):
    extents, edges = graph
    ranks = ranks_of(len(extents), edges)
    assume(max(Counter(ranks.values()).values(), default=0) < 16)  # a full rank has no room
    for source in {a for a, _ in edges} - {b for _, b in edges}:
        assert ranks[source] == min(ranks[b] for a, b in edges if a == source) - 1


def test_a_source_follows_a_reader_that_a_crowded_rank_pushes_down():
    crowd = [(source, 40) for source in range(40)]
    ranks = ranks_of(45, [*crowd, (40, 41), (41, 42), (42, 44), (43, 44)])
    assert ranks[43] == ranks[44] - 1


@pytest.mark.parametrize(
    "side",
    [
        pytest.param([(0, 2), (1, 2), (2, 3)], id="two sources that are joined first"),
        pytest.param([(0, 1), (0, 2), (2, 3)], id="a source that is also an output"),
        pytest.param([], id="vertices without edges"),
    ],
)
def test_the_side_branches_of_layers_do_not_gather_at_the_top(side):
    """Each layer has four vertices, of which the last is on the main path."""
    starts = range(0, 4 * 30, 4)
    edges = [(start + a, start + b) for start in starts for a, b in side]
    ranks = ranks_of(4 * 30, [*edges, *itertools.pairwise(start + 3 for start in starts)])
    assert max(Counter(ranks.values()).values()) <= 4
    assert all(ranks[b] - ranks[a] == 1 for a, b in edges)


def test_a_wide_graph_is_not_drawn_as_a_line():
    fan = [(0, reader) for reader in range(1, 400)]
    ranks = arrange([(50, 20)] * 400, fan, 10).ranks
    assert max(sum(slot.vertex is not None for slot in rank) for rank in ranks) == 20


def test_long_edges_get_no_dummy_vertices():
    """As in a gradient, where the first values are read last."""
    count = 2000
    edges = [
        *itertools.pairwise(range(count)),
        *((n, count - 1 - n) for n in range(count // 2 - 1)),
    ]
    ranking = arrange([(50, 20)] * count, edges, 10)
    assert len(ranking.long_edges) > count // 2 - MAX_SPAN
    assert sum(map(len, ranking.ranks)) < count + MAX_SPAN**2
