"""Run notebooks top to bottom, each in a fresh kernel: python notebooks/execute.py [file ...]"""

import argparse
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).resolve().parent


def execute(path: Path) -> nbformat.NotebookNode:
    """A copy of the notebook with its outputs. A cell that fails raises."""
    notebook = nbformat.read(path, as_version=4)
    if any(cell.get("outputs") for cell in notebook.cells):
        raise SystemExit(f"{path.name} was saved with outputs: clear them before committing.")
    return NotebookClient(notebook, timeout=600).execute(cwd=path.parent)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="by default, all of them")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="keep copies with outputs")
    arguments = parser.parse_args()
    for path in arguments.files or sorted(FOLDER.glob("*.ipynb")):
        start = time.perf_counter()
        notebook = execute(path)
        print(f"{path.name}: {time.perf_counter() - start:.0f} s", flush=True)
        if arguments.save:
            arguments.save.mkdir(parents=True, exist_ok=True)
            nbformat.write(notebook, arguments.save / path.name)


if __name__ == "__main__":
    main()
