"""Rule family x storage x placement x way to save: each cell does what the table in the manual says."""

import itertools
import random
import re
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from resumed_runs import (
    FAMILIES,
    HOSTS,
    PLACEMENTS,
    STORAGES,
    WAYS,
    Cell,
    both_runs,
    join_hosts_to_ranks,
    rank,
    under_trainer,
)

from ranks import everything, on_ranks
from support import assert_same_bits

MANUAL = Path(__file__).parents[2] / "docs" / "checkpoints.md"
RESUMES, RAISES = "resumes", "raises at the save"


def promised():
    """The manual's word for each way and placement."""
    header = f"| Saved by | {' | '.join(PLACEMENTS)} |"
    lines = MANUAL.read_text("utf-8").partition(header)[2].strip().split("\n\n")[0].splitlines()[1:]
    rows = [re.split(r"\s*\|\s*", line)[1:-1] for line in lines]
    return {(way, at): word for way, *words in rows for at, word in zip(PLACEMENTS, words, strict=True)}


def sample():
    """Every way in one process, every way under one placement on ranks, and every cell that raises. The pairs
    of family and storage are dealt out in a seeded order."""
    pairs = list(itertools.product(FAMILIES, STORAGES))
    random.Random(0).shuffle(pairs)
    places = [*itertools.product(PLACEMENTS[:1], WAYS), *zip(itertools.cycle(PLACEMENTS[1:]), WAYS)]
    places += [(at, way) for (way, at), word in promised().items() if word == RAISES]
    return [Cell(way, at, *pair) for (at, way), pair in zip(places, itertools.cycle(pairs))]


def check(cell, folder):
    if promised()[cell.way, cell.placement] == RAISES:
        with pytest.raises(ValueError, match=r"only the first rank's part.*consolidate_state_dict"):
            both_runs(cell, folder)
        return
    unbroken, resumed = both_runs(cell, folder)
    expected = everything(unbroken)
    assert_same_bits(everything(resumed), expected)
    for ours, theirs in zip(*(opt.state_dict()["param_groups"] for opt in (resumed, unbroken)), strict=True):
        for key in ("progress", "lr", "k", "weight_sum"):
            assert ours.get(key) == theirs.get(key), key

    # The cell has run what it is named for.
    assert len(unbroken.param_groups[0]["progress"]["norms"]) == 4
    is_sharded = any(
        hasattr(entry, "placements") for own in unbroken.state.values() for entry in own.values()
    )
    assert is_sharded == (cell.placement in ("`shard`", "FSDP2"))
    if cell.storage == "int8" and rank() == 0:
        assert torch.uint8 in {entry.dtype for entry in expected.values()}


def check_the_manuals_callback(folder):
    import transformers

    (code,) = re.findall(
        r"^class Consolidate.*?(?=^```)", MANUAL.read_text("utf-8"), re.DOTALL | re.MULTILINE
    )
    exec(code, names := {"transformers": transformers})
    cell = Cell("the stock Trainer", "`shard`", "SOAP", "split")
    runs = under_trainer(cell, folder, stock=True, callbacks=[names["Consolidate"]])
    assert_same_bits(*map(everything, runs))


def _check_all(cells, folder):
    warnings.simplefilter("ignore")
    if dist.is_initialized():
        join_hosts_to_ranks()
        check_the_manuals_callback(folder / "callback")
    for cell in cells:
        try:
            check(cell, folder)
        except BaseException as error:
            raise AssertionError(cell) from error


def check_all(cells, folder):
    """One launch of ranks, since importing the hosts there takes longer than a hundred cells."""
    for package in ("accelerate", "transformers", "lightning"):
        pytest.importorskip(package)
    cells += [replace(c, one_file=False) for c in cells if c.way in HOSTS and c.placement == "FSDP2"]
    with warnings.catch_warnings():
        _check_all([cell for cell in cells if cell.placement == PLACEMENTS[0]], folder)
    on_ranks(2, _check_all, [cell for cell in cells if cell.placement != PLACEMENTS[0]], folder, patience=900)


def test_the_manual_has_a_word_for_every_way_and_placement():
    assert promised().keys() == set(itertools.product(WAYS, PLACEMENTS))
    assert set(promised().values()) == {RESUMES, RAISES}


def test_a_sample_of_the_cells_resumes_bit_for_bit_or_raises_at_the_save(tmp_path):
    check_all(sample(), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_cell_resumes_bit_for_bit_or_raises_at_the_save(family, tmp_path):
    check_all([Cell(*cell) for cell in itertools.product(WAYS, PLACEMENTS, [family], STORAGES)], tmp_path)
