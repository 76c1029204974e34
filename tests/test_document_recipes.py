"""The manual's two recipes for documents, on real models, through a kill and a resume."""

import re
import subprocess

import numpy as np
import pytest

import raybatch
from tests.support import manual
from tests.support.helpers import ROOT, cli, command, started, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.release, pytest.mark.model]


def comparable(row):
    """Return a row without its vector, and that vector."""
    vector = row.pop("vector", None)
    return row, vector["embedding"] if vector else []


@pytest.mark.parametrize("title", ["One summary for each long document", "An index for retrieval"])
def test_a_recipe_gives_the_same_rows_after_a_kill(tmp_path, title):
    [job] = re.findall(r"```yaml\n(.*?)```", manual.SECTIONS[f"recipes: {title}"], re.DOTALL)
    (tmp_path / "jobs").symlink_to(ROOT / "jobs")
    (file := tmp_path / "job.yaml").write_text(job)
    suffix = re.search(r"output: \w+(\.\w+)", job)[1]
    # One request at a time, so that the kill comes between two of them, and rounding changes no answer.
    whole, killed = (["run", file, "-o", tmp_path / (name + suffix), "--batch-size=1"] for name in ("whole", "killed"))
    assert cli(*whole).returncode == 0

    with started(command(*killed), stderr=subprocess.DEVNULL) as driver:
        journal = f".killed{suffix}.raybatch/_raybatch/journal/*/0*.parquet"
        wait_for(lambda: len(list(tmp_path.glob(journal))) > 1 or driver.poll() is not None)
    assert raybatch.status(killed[3]).state != "finished" and not killed[3].exists()
    resumed = cli(*killed)
    assert resumed.returncode == 0, resumed.stderr

    expected, found = (map(comparable, raybatch.results(each[3]).to_pylist()) for each in (whole, killed))
    for (row, vector), (other_row, other_vector) in zip(expected, found, strict=True):
        assert row == other_row and not row["error"] and np.allclose(vector, other_vector, atol=1e-5)
    assert raybatch.status(killed[3]).prompt_tokens == raybatch.status(whole[3]).prompt_tokens
