"""Digests by which a run knows that its inputs, its functions and jaxirl itself are still the same."""

import dataclasses
import functools
import hashlib
import re
import site
import sys
import sysconfig
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, Generic, TypeVar

import jax
import numpy as np

import jaxirl

_T = TypeVar("_T")
_PACKAGE = Path(jaxirl.__file__).parent
_INSTALLED = (str(_PACKAGE), sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
_IMPORTED = time.time()
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_PLAIN = (type(None), bool, int, float, complex, str, bytes)


@functools.cache
def _source_digest() -> str:
    return fingerprint([path.read_text("utf-8") for path in sorted(_PACKAGE.rglob("*.py"))])


def code_version() -> str:
    """The version number alone would not tell two checkouts apart."""
    return f"{jaxirl.__version__} ({_source_digest()})"


def code_is_as_shipped() -> bool:
    """False once a file is edited under a running process, or a function patched: `code_version` then misleads."""
    modules = [module for name, module in sys.modules.copy().items() if name.startswith("jaxirl.")]
    members = [member for module in modules for member in list(vars(module).values())]
    classes = [member for member in members if isinstance(member, type) and member.__module__.startswith("jaxirl.")]
    members += [member for owner in classes for member in vars(owner).values()]
    patched = any(isinstance(member, FunctionType) and _is_users(member) for member in members)
    return not patched and all(path.stat().st_mtime <= _IMPORTED for path in _PACKAGE.rglob("*.py"))


def built_in_text(value: Any) -> str | None:
    """All of a value as text, if it is made of nothing but plain values and jaxirl's own classes and functions."""
    if type(value) in _PLAIN or isinstance(value, np.number):
        return repr(value)
    if isinstance(value, ByValue):
        return built_in_text(value.value)
    named = value if isinstance(value, FunctionType) else type(value)
    name = f"{named.__module__}.{named.__qualname__}"
    if not name.startswith("jaxirl.") or "<" in name:  # a local function has captured who knows what
        return None
    if value is not named and not dataclasses.is_dataclass(value):
        return None
    parts = [built_in_text(part) for part in vars(value).values()]
    return None if None in parts else f"{name}{parts}"


def fingerprint(*parts: Any) -> str:
    """A digest of values, arrays and functions that is the same in every process."""
    digest = hashlib.sha256()
    for piece in _pieces(parts, ()):
        digest.update(f"{piece};".encode() if isinstance(piece, str) else piece)
    return digest.hexdigest()[:16]


@dataclasses.dataclass(frozen=True)
class ByValue(Generic[_T]):
    """The key of a compiled program. A user's object need not be hashable, frozen or honest about equality."""

    value: _T = dataclasses.field(compare=False)
    key: tuple[type, str] = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "key", (type(self.value), built_in_text(self.value) or fingerprint(self.value)))


def description(options: Any) -> str:
    """A readable identity: the `repr`, and a digest if that does not say everything."""
    text = _ADDRESS.sub("", repr(options))
    return text if _is_plain(options) else f"{text} {fingerprint(options)}"


def _is_plain(value: Any) -> bool:
    if dataclasses.is_dataclass(value) and not _is_users(type(value)):
        return all(_is_plain(getattr(value, field.name)) for field in dataclasses.fields(value))
    return isinstance(value, (*_PLAIN, np.number))


def _is_users(item: Any) -> bool:
    """An installed library's code goes by its name. The user's own may change between two runs."""
    module = item if isinstance(item, ModuleType) else sys.modules.get(item.__module__)
    if module is None or module.__name__ == "__main__":
        return True
    return not (getattr(module, "__file__", None) or _INSTALLED[0]).startswith(_INSTALLED)


def _pieces(value: Any, within: tuple[int, ...]) -> Iterator[Any]:
    if isinstance(value, _PLAIN) or value is Ellipsis:
        yield repr(value)
    elif isinstance(value, np.ndarray | np.generic | jax.Array) and value.dtype != object:
        array = np.ascontiguousarray(jax.random.key_data(value) if "key" in str(value.dtype) else value)  # type: ignore[arg-type]
        yield f"{array.dtype}{array.shape}"
        yield array.reshape(-1).view(np.uint8).data
    elif id(value) in within:  # a function that calls itself, say
        yield f"cycle {within.index(id(value))}"
    else:
        yield f"{type(value).__qualname__}("
        for part in _parts(value):
            yield from _pieces(part, (*within, id(value)))
        yield ")"


def _parts(value: Any) -> Any:
    """What an object's behaviour depends on. File names and line numbers are left out."""
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, set | frozenset):
        return sorted(map(fingerprint, value))
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, FunctionType):
        own: list[Any] = (
            [value.__code__, _globals_used(value)] if _is_users(value) else [value.__module__, value.__qualname__]
        )
        own += [value.__code__] * (value.__name__ == "<lambda>")
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        return [*own, value.__defaults__, value.__kwdefaults__, captured]
    if isinstance(value, type):
        bodies = [vars(base) for base in value.__mro__ if _is_users(base)]
        members = [item for body in bodies for item in body.items() if item[0][:2] != "__" or item[0] == "__call__"]
        return value.__qualname__, [item for item in members if item[0] != "_abc_impl"]
    if isinstance(value, property):
        return [value.fget]
    if hasattr(value, "__func__"):
        return value.__func__, getattr(value, "__self__", None)
    if dataclasses.is_dataclass(value):
        fields = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
        return [type(value), *fields, *([getattr(value, "__dict__", None)] if _is_users(type(value)) else [])]
    if hasattr(value, "__wrapped__"):  # as `jax.jit` leaves it
        return [value.__wrapped__]
    try:
        recipe = value.__reduce_ex__(4)
    except TypeError:  # a lock or an open file has no contents to compare
        return []
    return [recipe] if isinstance(recipe, str) else [list(x) if isinstance(x, Iterator) else x for x in recipe]


def _globals_used(function: FunctionType) -> list[Any]:
    def names(code: CodeType) -> set[str]:
        return set(code.co_names).union(*(names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))

    used, scopes, found = sorted(names(function.__code__)), [function.__globals__], []
    for scope in scopes:  # grows by each of the user's modules that the function reaches into
        for value in [scope[name] for name in used if name in scope]:
            found.append(value)
            if isinstance(value, ModuleType) and _is_users(value) and all(vars(value) is not seen for seen in scopes):
                scopes.append(vars(value))
    return found
