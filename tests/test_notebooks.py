"""Each notebook runs in a real kernel, with its first code cell replaced by a small size."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb")), ids=lambda p: p.stem
)
def test_a_notebook_runs(path, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    notebook = nbformat.read(path, 4)
    first, *others = (cell for cell in notebook.cells if cell.cell_type == "code")
    first.source = f"MODEL, STEPS, CAPS = {str(tiny_model)!r}, 2, [1.0]"
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    assert any(cell.outputs for cell in others)
