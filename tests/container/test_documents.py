import pytest
from native import graph_of, random

import tensorkiln as tk
from tensorkiln.formats.documents import Document, decode, encode
from tensorkiln.graph import Symbol, sizes
from tensorkiln.operators import OPERATORS


@pytest.mark.parametrize("name", sorted(OPERATORS))
def test_every_operator_comes_back_equal(name):
    kind = OPERATORS[name]
    operators = tuple(kind(**sample.attributes) for sample in kind.samples)
    assert decode(encode(operators)) == operators


def test_sizes_come_back_equal_and_fresh_ones_meet_no_others():
    n, fresh = Symbol("n"), sizes.fresh_symbol()
    long = sizes.broadcast(n, sizes.minimum(Symbol("m") // 3, 7)) * n - 2
    same, first, second = decode(encode((long, fresh, fresh + 1)))
    assert (same, first + 1) == (long, second)
    assert first != fresh


@pytest.mark.parametrize(
    "content",
    ['{"eval": {"x": 1}}', '{"Origin": {"colour": 1}}', '{"array": 0}', '{"size": [[1, 0]]}', "["],
)
def test_malformed_content_is_refused(content):
    with pytest.raises(tk.Error):
        decode(Document(b'{"atoms": [], "content": %s}' % content.encode()))


def test_a_digest_tells_constants_apart():
    def digest(constant):
        return encode(graph_of(lambda x: x + x.writer.constant(constant), random((2, 2)))).digest()

    square = random((2, 2))
    assert digest(square) == digest(square.T.copy().T) != digest(square.T)
