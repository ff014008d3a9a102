"""Write api.md from the docstrings: python docs/build_api.py"""

import ast
import dataclasses
import enum
import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

import jaxirl as ji
from jaxirl import shapes
from jaxirl.files.models import with_feature_table
from jaxirl.runtime.options import Runtime

PAGE = Path(__file__).with_name("api.md")
MEMBERS = {
    "Dynamics": ["from_dense", "from_sparse", "stack", "with_probabilities", "to_dense", "to_sparse"],
    "MDP": ["from_gymnasium"],
    "Demonstrations": ["from_arrays", "subset", "to_table"],
    "LP": ["paper"],
    "MaxEnt": ["paper"],
    "AceIRL": ["paper"],
    "Prior": ["gaussian", "sparse", "log_density"],
    "Method": ["fit", "check", "channels", "uncertainty"],
    "Problem": ["reward"],
    "Strategy": ["propose", "model"],
    "Knowledge": ["model"],
    "RewardFunction": ["unflatten"],
    "Explorer": ["run", "propose", "observe", "update", "result", "save", "load"],
}
_BUILT_BY_METHODS = ("Dynamics", "Demonstrations", "InputError", "Knowledge", "Method", "Prior", "Strategy")


def _definition(item: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(item)))).body[0]


def _fields(item: type) -> list[str]:
    """With their types and defaults as the source spells them."""
    written = {
        line.target.id: ast.unparse(line)
        for base in reversed(item.__mro__)
        if base.__module__.startswith("jaxirl")
        for line in _definition(base).body
        if isinstance(line, ast.AnnAssign)
    }
    parameters = inspect.signature(item).parameters.values()
    listed = [re.sub(r"field\(default=(.*), (metadata|kw_only)=.*", r"\1", written[each.name]) for each in parameters]
    by_position = sum(each.kind != each.KEYWORD_ONLY for each in parameters)
    return listed[:by_position] + ["*"] * (by_position < len(listed)) + listed[by_position:]


def signature(name: str, item: Any) -> str:
    if name in _BUILT_BY_METHODS or isinstance(item, enum.EnumType):
        return name
    if dataclasses.is_dataclass(item) or hasattr(item, "_fields"):
        return f"{name}({', '.join(_fields(item))})"
    function = _definition(item.__init__ if inspect.isclass(item) else item)
    returns = "" if inspect.isclass(item) else f" -> {ast.unparse(function.returns)}"
    return f"{name}({re.sub('^(self|cls)(, )?', '', ast.unparse(function.args))}){returns}"


def entry(name: str, item: Any) -> str:
    text = inspect.getdoc(item) or ""
    text = re.sub(
        r"^Args:\n((?: .*\n?)+)",
        lambda match: re.sub(r"^    (\w+):", r"- `\1`:", match[1], flags=re.M),
        text,
        flags=re.M,
    )
    text = re.sub(r"^(>>> .*)", r"```pycon\n\1\n```", text, count=1, flags=re.M | re.S)
    return f"### {name}\n\n`{signature(name, item)}`\n\n{text}".rstrip() + "\n"


def render() -> str:
    parts = [
        "# API reference\n\nBuilt from the docstrings by `python docs/build_api.py`. The tests run its examples.\n"
        "[Results](results.md#fields) lists the fields of every Dataset. These types say an array's shape:\n",
        "```text\n"
        + "\n".join(re.findall(r"^\w+ = (?:Float|Shaped)\[.*", inspect.getsource(shapes), re.M))
        + "\n```\n",
    ]
    modules = [name for name in ji.__all__ if inspect.ismodule(getattr(ji, name))]
    parts.append("## jaxirl\n")
    for name in sorted(set(ji.__all__) - set(modules), key=lambda name: (name[0].isupper(), name)):
        parts.append(entry(name, getattr(ji, name)))
        parts += [entry(f"{name}.{member}", getattr(getattr(ji, name), member)) for member in MEMBERS.get(name, ())]
    parts.append(entry("**options", Runtime).replace("`**options(", "`(").replace("### **", "### "))
    for name in modules:
        module = getattr(ji, name)
        parts.append(f"## jaxirl.{name}\n\n{inspect.getdoc(module)}\n")
        parts += [
            entry(f"{name}.{member}", getattr(module, member))
            for member in module.__all__
            if callable(getattr(module, member))
        ]
    parts += ["## jaxirl.files.models\n", entry("with_feature_table", with_feature_table)]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(render())
