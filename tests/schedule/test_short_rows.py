"""A classifier's few scores are stored by column."""

import pytest
from native import check, kinds, random

from tensorkiln.graph import Symbol
from tensorkiln.operators.activations import Softmax
from tensorkiln.operators.reductions import ArgExtreme


@pytest.mark.parametrize(
    ("rows", "classes", "by_column"), [(Symbol("n"), 3, True), (37, 7, True), (37, 9, False)]
)
def test_scores_that_are_reduced(rows, classes, by_column):
    def classify(x):
        scores = x @ x.writer.constant(random((5, classes), seed=1)) + 1
        chances = Softmax(-1)(scores)
        return scores, chances, ArgExtreme(1)(chances), chances.sum([0])

    program = check(classify, random((37, 5)), shapes=[(rows, 5)])
    assert ("rows" not in kinds(program)) is by_column
