import numpy as np
import pytest

from gradclip._monitor.cli import main
from gradclip.numpy import Clipper


@pytest.mark.parametrize(
    ("count", "finding"), [(1, "The tensor at fault was '0'."), (9, "it was in 9 tensors")]
)
def test_one_tensor_is_not_blamed_for_a_nan_in_many(count, finding, tmp_path, capsys):
    log = tmp_path / "run.jsonl"
    with pytest.warns(RuntimeWarning):
        Clipper([], log=log).clip([np.array([np.nan if i < count else 1.0]) for i in range(9)])
    main(["summary", str(log), "--json"])
    assert finding in capsys.readouterr().out


def test_the_last_layer_with_nan_is_named(cli, tmp_path):
    log = tmp_path / "run.jsonl"
    gradients = {f"blocks.{i}": np.array([np.nan if i < 7 else 1.0]) for i in range(8)}
    with pytest.warns(RuntimeWarning):
        Clipper([], log=log).clip(gradients)
    found = cli.json("summary", log)
    assert "where backward met it, is 'blocks.6'" in found["findings"][0]
    assert found["worst_steps"][0]["tensors"] == ["blocks.6", "blocks.5", "blocks.4"]


@pytest.mark.parametrize(("cause", "guessed"), [("forward", False), ("not-reproduced", True)])
def test_a_known_cause_takes_the_place_of_the_guess(cli, train, cause, guessed):
    log = train([np.nan])
    why = f'"explanation":{{"text":"The result of div is NaN.","cause":"{cause}"}},"nonfinite"'
    log.write_text(log.read_text().replace('"nonfinite"', why))
    finding = cli.json("summary", log)["findings"][0]
    assert ("'b'" in finding, "The explanation of step 0" in finding) == (guessed, not guessed)
