"""Random programs of nested loops and branches, against XLA."""

import jax
import pytest
from random_programs import check


@pytest.mark.parametrize("seed", range(40))
def test_a_random_program(seed):
    check(seed)


@pytest.mark.exhaustive
@pytest.mark.parametrize("first", range(0, 10_000, 100))
def test_a_hundred_random_programs(first):
    for seed in range(first, first + 100):
        check(seed)
    jax.clear_caches()
