import shutil
import sys

import nbclient
import nbformat

from tests.support.helpers import ROOT


def run_notebook(name, folder, monkeypatch):
    """Returns it with its outputs, and the HTML of each."""
    monkeypatch.setenv("PATH", f"{sys.prefix}/bin", prepend=":")
    shutil.copytree(ROOT / "jobs", folder / "jobs")
    (folder / "notebooks").mkdir()
    notebook = nbformat.read(ROOT / f"notebooks/{name}.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=folder / "notebooks", timeout=400)
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", ()))
    return notebook, [output.get("data", {}).get("text/html", "") for output in outputs]
