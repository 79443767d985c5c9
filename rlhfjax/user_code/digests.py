"""Tells whether a user's function has changed, alike in every process.

What can be imported by name is its file's code, with that of the user's files which it imports. Anything else, such as
a partial, a closure or a notebook's function, is its own code and the plain data that it is bound to.
"""

import ast
import inspect
import os
import re
import sys
import sysconfig
import textwrap
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rlhfjax.errors import PACKAGE_FOLDER
from rlhfjax.user_code.importing import origin

CODE_SUFFIX = "_code"
"""Ends the name of a digest of code. Other code earns a resumed run only a note, since a function may need mending."""


def code_digest(function: Any) -> str:
    """Of a function, a class or a list of them, as FILES/BOUND."""
    files: set[Path] = set()
    bound = _described(function, files, ())
    texts = "\n".join(_code_with_imports(files)), bound
    return "/".join(f"{zlib.crc32(text.encode(errors='replace')):08x}" for text in texts)


def alike_on_all_hosts(digest: str) -> str:
    """Without what functions are bound to, which may rightly be a host's own, as its number or its server's address."""
    return re.sub(r"/\w+", "", digest)


def _described(value: Any, files: set[Path], within: tuple[int, ...]) -> str:
    """Adds to `files` those whose code stands for a part of `value`."""
    if value is None or isinstance(value, bool | int | float | str | bytes | re.Pattern):
        return "path" if isinstance(value, str) and os.path.isabs(value) and os.path.exists(value) else repr(value)
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return str(zlib.crc32(np.asarray(value).tobytes())) if jnp.issubdtype(value.dtype, np.number) else ""
    if id(value) in within:
        return ""
    if named := _importable(value):
        module, name = named
        files.update([Path(file)] if (file := getattr(module, "__file__", None)) else [])
        return name
    parts = [_described(part, files, (*within, id(value))) for part in _parts(value, files)]
    return f"({' '.join(sorted(parts) if isinstance(value, set | frozenset | dict) else parts)})"


def _importable(value: Any) -> tuple[Any, str] | None:
    """Its module, and its name there. The rest of a script or a notebook is no part of a function in it."""
    if inspect.ismodule(value):
        return value, ""
    if not callable(value):
        return None
    module, name = sys.modules.get(getattr(value, "__module__", "")), getattr(value, "__name__", "")
    is_named = getattr(module, "__name__", "__main__") != "__main__" and getattr(module, name, None) is value
    return (module, name) if is_named else origin(value)


def _parts(value: Any, files: set[Path]) -> list[Any]:
    if isinstance(value, list | tuple | set | frozenset | dict):
        return list(value.items() if isinstance(value, dict) else value)
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.isfunction(value):
        return _function_parts(value, files)
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if inspect.isclass(value):
        own = {name: x for name, x in vars(value).items() if not name.startswith("__") or inspect.isfunction(x)}
        return [value.__bases__, own]
    if isinstance(value, property):
        return [value.fget]
    # A library's object, such as a client or a lock, holds state and addresses.
    file = getattr(sys.modules.get(type(value).__module__), "__file__", None)
    is_own = _is_users(file) if file else type(value).__module__ not in sys.builtin_module_names
    if is_own or isinstance(value, SimpleNamespace):
        return [type(value), getattr(value, "__dict__", None)]
    return [inspect.getattr_static(value, "__wrapped__", None) and value.__wrapped__]


def _function_parts(function: FunctionType, files: set[Path]) -> list[Any]:
    code: CodeType | str = function.__code__  # all there is of one that was typed into an interpreter
    with suppress(OSError, SyntaxError):
        tree = ast.parse(textwrap.dedent(inspect.getsource(function.__code__)))
        files.update(_imported_files(tree, Path(function.__code__.co_filename)))
        code = ast.unparse(tree)
    bound = {name: function.__globals__.get(name) for name in _global_names(function.__code__)}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            bound[name] = cell.cell_contents
    return [code, function.__defaults__, function.__kwdefaults__, {k: x for k, x in bound.items() if x is not None}]


def _global_names(code: CodeType) -> set[str]:
    """Those of its inner functions and comprehensions too."""
    return set(code.co_names).union(*(_global_names(x) for x in code.co_consts if isinstance(x, CodeType)))


def _is_users(file: str | Path) -> bool:
    """Not Python's, ours or an installed library's."""
    is_installed = {"site-packages", "dist-packages"} & {*Path(file).parts}
    return not is_installed and not any(map(Path(file).is_relative_to, (PACKAGE_FOLDER, sysconfig.get_path("stdlib"))))


def _code_with_imports(files: Iterable[Path]) -> list[str]:
    """Without comments or layout, and in an order that does not depend on where the files lie."""
    code: dict[Path, str] = {}
    waiting = list(files)
    while waiting:
        if (file := waiting.pop().resolve()) not in code and file.suffix == ".py" and _is_users(file):
            code[file] = ""
            with suppress(OSError, SyntaxError, ValueError):  # an import that is never reached may be broken
                tree = ast.parse(file.read_bytes())
                code[file] = ast.unparse(tree)
                waiting += _imported_files(tree, file)
    return sorted(code.values())


def _imported_files(tree: ast.AST, file: Path) -> Iterator[Path]:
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
