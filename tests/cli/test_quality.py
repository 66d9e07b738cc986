import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from schuss._tools.quality import runs, table
from schuss.cli import app


def quality(*arguments):
    return CliRunner().invoke(app, ["quality", *map(str, arguments)])


def test_at_a_low_rate_plain_bf16_misses_the_bound_that_a_master_meets(device, tmp_path, monkeypatch):
    monkeypatch.setitem(runs.STUDIES, "low-rate", replace(runs.STUDIES["low-rate"], batch=4, held_out=16))
    formats = ["--format=split8-int8", "--format=none-fp32"]
    path = tmp_path / "quality.json"
    result = quality(
        "--study=low-rate", "--steps=8", "--seeds=1", *formats, "--device", device, "--json", path
    )

    assert result.exit_code == 0, result.output
    (study,) = json.loads(path.read_text())["studies"]
    reference, split8, plain = study["rows"]
    assert reference["losses"][0] < reference["first_losses"][0]
    assert (split8["within"], plain["within"]) == (True, False)
    assert f"| bfloat16 | none | fp32 | {plain['losses'][0]:.4f} |" in result.stdout


@pytest.mark.parametrize(
    ("reference", "losses", "within"),
    [
        ([2.0, 2.0], [2.0, 2.03], True),
        ([2.0, 2.0], [2.02, 2.03], False),
        ([1.97, 2.03], [2.02, 2.03], True),
        ([1.97, 2.03], [2.0, 2.2], False),
        ([2.0, 2.0], [2.0, float("nan")], False),
    ],
)
def test_the_bound_is_one_percent_or_the_spread_of_the_reference(reference, losses, within):
    finished = [
        runs.Run(runs.STUDIES["demo"], name, seed, None, loss)
        for name, own in ((runs.REFERENCE, reference), ("fp32-int8", losses))
        for seed, loss in enumerate(own)
    ]
    assert table.rows(finished)[1].within == within


def test_an_unknown_format_is_refused_with_the_choices():
    result = quality("--format=int4")
    assert result.exit_code == 1
    assert "split8-int8" in result.output
