"""The code in a user's files, and in the other files of theirs that those import."""

import ast
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from rlhfjax.errors import PACKAGE_FOLDER


def is_users(file: str | Path) -> bool:
    """Not Python's, ours or an installed library's."""
    is_installed = {"site-packages", "dist-packages"} & {*Path(file).parts}
    return not is_installed and not any(map(Path(file).is_relative_to, (PACKAGE_FOLDER, sysconfig.get_path("stdlib"))))


def code_with_imports(files: Iterable[Path]) -> list[str]:
    """Without comments or layout, and in an order that does not depend on where the files lie."""
    code: dict[Path, str] = {}
    waiting = list(files)
    while waiting:
        if (file := waiting.pop().resolve()) not in code and file.suffix == ".py" and is_users(file):
            code[file] = ""
            with suppress(OSError, SyntaxError, ValueError):  # an import that is never reached may be broken
                tree = ast.parse(file.read_bytes())
                code[file] = ast.unparse(tree)
                waiting += imported_files(tree, file)
    return sorted(code.values())


def imported_files(tree: ast.AST, file: Path) -> Iterator[Path]:
    """Those that are imported inside functions too. Nothing is run."""
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            parts = [x for x in f"{getattr(node, 'module', None) or ''}.{alias.name}".split(".") if x]
            level = getattr(node, "level", 0)
            for folder in file.parents[level - 1 : level] if level else _folders_holding(parts[0]):
                for path in (folder.joinpath(*parts[:end]) for end in range(not level, len(parts) + 1)):
                    yield from filter(Path.is_file, (path / "__init__.py", Path(f"{path}.py")))


def _folders_holding(module: str) -> list[Path]:
    try:
        spec = find_spec(module)
    except (ImportError, ValueError):
        spec = None
    if spec is None:
        return []
    places = spec.submodule_search_locations or ([spec.origin] if spec.has_location and spec.origin else [])
    return [Path(place).parent for place in places]
