"""Write api.md from the docstrings: python docs/build_api.py"""

import inspect
import re
from pathlib import Path
from typing import Any

import jaxirl as ji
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


def entry(name: str, item: Any) -> str:
    call = ""
    if name not in _BUILT_BY_METHODS and not (inspect.isclass(item) and name.startswith("kernels.")):
        parameters = [
            p.replace(annotation=p.empty) for p in inspect.signature(item).parameters.values() if p.name != "self"
        ]
        call = str(inspect.Signature(parameters))
    text = inspect.getdoc(item) or ""
    text = re.sub(
        r"^Args:\n((?: .*\n?)+)",
        lambda match: re.sub(r"^    (\w+):", r"- `\1`:", match[1], flags=re.M),
        text,
        flags=re.M,
    )
    text = re.sub(r"^(>>> .*)", r"```pycon\n\1\n```", text, count=1, flags=re.M | re.S)
    return f"### {name}\n\n`{name}{call}`\n\n{text}".rstrip() + "\n"


def render() -> str:
    parts = [
        "# API reference\n\nBuilt from the docstrings by `python docs/build_api.py`. The tests run its examples.\n"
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
