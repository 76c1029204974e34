"""The benchmarks reach into the library, and run too rarely for anyone to notice when it moves."""

import gc
import json

from benchmarks import stages


def test_every_stage_of_a_row_is_timed(tmp_path, capsys):
    try:
        stages.main(tmp_path, rows=20_000)  # enough for a commit
    finally:
        gc.enable()
    assert json.loads(capsys.readouterr().out)["in all"] > 0
    assert list((tmp_path / "out").glob("*.parquet"))
