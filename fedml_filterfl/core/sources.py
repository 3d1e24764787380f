"""Finding the code that a user's plugin consists of: its own file, and its helpers."""

import ast
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from importlib.machinery import PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from fedml_filterfl.core.digests import digest


def is_users(path: Path) -> bool:
    """Tell whether a file is neither the system's, an installed library's nor ours."""
    return not any(map(path.resolve().is_relative_to, _libraries()))


@cache
def _libraries() -> list[Path]:
    here = Path(__file__).parents[1]
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    folders += ["/proc", "/sys", "/dev", "/etc", "/usr/share", "/usr/lib"]
    ours = (here, here / "attacks", here / "configs")
    return [path.resolve() for path in (*map(Path, folders), *ours)]


def source_files(name: str, file: Path) -> dict[str, Path]:
    """Return a module and those that it imports, by name, but for installed libraries.

    The imports are read from the source, so those inside functions count too.
    """
    found, waiting = {name: file}, [name]
    while waiting:
        module = waiting.pop()
        for other in _imports(module, found[module]):
            path = None if other in found else _locate(other, file.parent)
            if path and (is_users(path) or other.partition(".")[0] == name.partition(".")[0]):
                found[other] = path
                waiting.append(other)
    return found


def _imports(module: str, file: Path) -> Iterator[str]:
    package = module if file.name == "__init__.py" else module.rpartition(".")[0]
    names = []
    with suppress(OSError, SyntaxError, ValueError):  # compiled, or the import will tell
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and (package or not node.level):
                with suppress(ImportError):
                    base = resolve_name("." * node.level + (node.module or ""), package)
                    names += [f"{base}.{alias.name}" for alias in node.names]
    for name in names:
        while name:
            yield name
            name = name.rpartition(".")[0]


def _locate(name: str, beside: Path) -> Path | None:
    """Find a module's file without running any code."""
    first, *rest = name.split(".")
    if first == "__main__":
        return None
    spec = PathFinder.find_spec(first, [str(beside)])
    if not (spec and spec.origin):
        with suppress(ImportError, ValueError):
            spec = find_spec(first) or spec
    for part in rest:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    return Path(spec.origin) if spec and spec.origin and spec.has_location else None


def definition_digest(item: Any) -> str:
    """Digest a class or function of a notebook or script, with the constants and code it uses."""
    return digest(_definition(item, set()))


def _definition(item: Any, seen: set[int]) -> Any:
    inner = partial(_definition, seen=seen)
    match item:
        case None | bool() | int() | float() | str() | bytes():
            return item
        case tuple():
            return list(map(inner, item))
        case frozenset():
            return sorted(map(repr, item))
        case staticmethod() | classmethod():
            return inner(item.__func__)
        case property():
            return inner(item.fget)
        case partial():
            return inner((item.func, item.args, tuple(item.keywords.items())))
        case CodeType():
            return inner((item.co_code, item.co_consts, item.co_names))
    if hasattr(type(item), "__array__"):
        return item
    if id(item) in seen:
        return None
    seen.add(id(item))
    module = sys.modules.get(getattr(item, "__module__", None) or getattr(item, "__name__", ""))
    if module and module.__name__ != "__main__" and (file := getattr(module, "__file__", None)):
        files = source_files(module.__name__, Path(file)) if is_users(Path(file)) else {}
        name = getattr(item, "__qualname__", None)
        return [name, sorted(digest(path.read_bytes()) for path in files.values())]
    if isinstance(item, FunctionType):
        used = [item.__globals__.get(name) for name in _names(item.__code__)]
        cells = [cell.cell_contents for cell in item.__closure__ or ()]
        keywords = tuple((item.__kwdefaults__ or {}).items())
        return inner((item.__code__, item.__defaults__, keywords, *used, *cells))
    if isinstance(item, type):
        members = [(k, v) for k, v in vars(item).items() if k not in _POSITIONAL]
        return inner((*item.__bases__, *members))
    return None  # a list or a dictionary may well be a log that the code fills


_POSITIONAL = ("__firstlineno__", "__annotate_func__")


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
