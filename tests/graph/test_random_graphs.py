"""`optimize` gives the original's values on random graphs, and the comparison would notice if not.

A failing seed runs alone with `python -m graph.random_graphs --first SEED --minutes 0`.
"""

import pytest
import tensorflow as tf

from layers.checks import runs_natively

from .random_graphs.comparison import faults
from .random_graphs.program import Program

SEEDS = 24  # in each test


@pytest.mark.parametrize("first", [0, SEEDS])
def test_random_graphs_keep_their_values(first):
    with runs_natively("PackedMatmul", "Norm", "Attention"):
        failures = [
            "\n".join([program.description, *found])
            for program in map(Program, range(first, first + SEEDS))
            if (found := faults(program))
        ]
        assert not failures, "\n\n".join(failures)


def with_first_result(change):
    """Stands in for `optimize`."""

    def optimize(function, **options):
        def changed(x, keep):
            first, *others = function(x, keep)
            return [change(first), *others]

        return tf.function(changed)

    return optimize


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda y: y * 1.0001, "is wrong"),
        (lambda y: y + 1e-12, "is wrong"),
        (lambda y: y / y * y, "is nan"),
        (lambda y: y[..., :1], "the results are"),
    ],
)
def test_the_comparison_sees_a_small_change(change, words):
    program = Program(0)
    program.blocks = [lambda x, run: tf.nn.relu(x)]
    assert not faults(program, with_first_result(tf.identity))
    assert words in "\n".join(faults(program, with_first_result(change)))
