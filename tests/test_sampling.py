"""What `make test` leaves to `make test-slow` is combinations, and never a value."""

import random
from pathlib import Path

from sampling import sampled_product

pytest_plugins = ["pytester"]


def test_a_sample_of_a_product_is_as_long_as_its_longest_axis_and_has_every_value():
    draw = random.Random(0)
    for _ in range(30):
        axes = [draw.sample(range(100), draw.randint(1, 7)) for _ in range(draw.randint(1, 3))]
        rows = sampled_product(*axes)
        assert len(rows) == max(map(len, axes))
        assert [set(column) for column in zip(*rows, strict=True)] == list(map(set, axes))


def test_only_the_combinations_of_a_large_product_become_slow(pytester, monkeypatch):
    monkeypatch.setattr("gc.unfreeze", lambda: None)  # The outer run goes on.
    pytester.makeconftest(Path(__file__).with_name("conftest.py").read_text("utf-8"))
    pytester.makeini("[pytest]\nmarkers = slow")
    pytester.makepyfile("""
        import pytest
        over = lambda name, count: pytest.mark.parametrize(name, range(count))

        @over("a", 5)
        @over("b", 4)
        def test_product(a, b): ...

        @over("a", 2)
        @over("b", 2)
        def test_small_product(a, b): ...

        @over("a", 20)
        def test_table(a, device): ...
    """)
    run = pytester.inline_run(
        "--collect-only", "-m", "not slow", "-k", "not cuda", "--disable-plugin-autoload"
    )
    names = [item.originalname for item in run.getcall("pytest_collection_finish").session.items]
    assert names == ["test_product"] * 5 + ["test_small_product"] * 4 + ["test_table"] * 20
