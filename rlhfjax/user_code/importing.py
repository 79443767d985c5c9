"""Importing a user's file, or one function of it from file.py:name."""

import importlib
import sys
import tempfile
import traceback
import zlib
from collections.abc import Callable
from contextlib import chdir
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from rlhfjax.errors import UserError, first_line, require, users_line
from rlhfjax.user_code.credentials import redacted, safe_cause

_LOADER = """__file__ = {path}
exec(compile(__import__("pathlib").Path(__file__).read_bytes(), __file__, "exec"))
"""
"""A module that runs the user's file. That file's own name may be taken, as math.py's is."""
_PREFIX = "rlhfjax_user_"
_imported: dict[str, ModuleType] = {}
"""The latest comes last."""


def import_function(option: str, source: str) -> Callable[..., Any]:
    """`source` is the value of the flag `option`, as file.py:name."""
    require(not source.endswith(".py"), f"{option} {source} names no function. Write {source}:function.")
    file, _, name = source.rpartition(":")
    function = getattr(import_file(option, file), name, None)
    if not callable(function):
        raise UserError(f"{option}: {file} has no function or class {name!r}.")
    return function


def import_file(option: str, file: str) -> ModuleType:
    """Once for the same contents, and under a name by which a spawned worker can import it too."""
    path = Path(file).expanduser().absolute()
    require(path.is_file(), f"{option}: there is no file {file}.")
    try:
        name = f"{_PREFIX}{zlib.crc32(bytes(path) + path.read_bytes()):08x}"
        Path(_loaders_folder().name, f"{name}.py").write_text(_LOADER.format(path=ascii(str(path))))
        if str(path.parent) not in sys.path:  # so that it can import its neighbours, as a script can
            sys.path.append(str(path.parent))
        importlib.invalidate_caches()
        with chdir(Path.cwd()):  # the file may go elsewhere, and the run's other paths may be relative
            module = importlib.import_module(name)
    except (Exception, SystemExit) as error:
        frames = [x for x in traceback.extract_tb(error.__traceback__) if _PREFIX not in x.filename]
        problem = f"{type(error).__name__}{users_line(frames)}: {redacted(first_line(error))}"
        raise UserError(f"{option}: importing {file} raised {problem}") from safe_cause(error)
    _imported.pop(name, None)
    _imported[name] = module
    return module


def origin(value: object) -> tuple[ModuleType, str] | None:
    """The file that `import_file` got this from, and its name there."""
    named = ((module, name, x) for module in reversed(_imported.values()) for name, x in list(vars(module).items()))
    return next(((module, name) for module, name, x in named if x is value), None)


@cache
def _loaders_folder() -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory(prefix="rlhfjax-")
    sys.path.append(folder.name)
    return folder
