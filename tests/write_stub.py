"""Writes `__init__.pyi`, where type checkers see each command's options. Run it after adding one."""

import inspect
import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Literal, Union, get_args, get_origin

import rasteer

STUB = Path(rasteer.__file__).with_suffix(".pyi")
HEAD = """# Written by tests/write_stub.py, from the commands and their configs. Do not edit it.
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from rasteer._version import __version__ as __version__
"""


def choices(annotation, imports):
    """The alternatives of a type, as source text. A config takes one item where it keeps a tuple."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return choices(parts[0], imports)
    if origin in (Union, UnionType):
        return [choice for part in parts for choice in choices(part, imports)]
    if origin is Literal:
        return [f"Literal{list(parts)}"]
    if origin in (tuple, Sequence):
        item = choices(parts[0], imports)
        return [*(item if origin is tuple else ()), f"Sequence[{union(item)}]"]
    if origin is Mapping:
        return ["Mapping[str, Any]"]
    if annotation in (str, int, float, bool):
        return [annotation.__name__]
    if getattr(annotation, "__module__", "").startswith("rasteer.") and inspect.isclass(annotation):
        imports[annotation.__name__] = annotation.__module__
        return [annotation.__name__]
    return [{NoneType: "None", os.PathLike: "os.PathLike"}.get(annotation, "Any")]


def union(types):
    return "Any" if "Any" in types else " | ".join(sorted(dict.fromkeys(types), key="None".__eq__))


def definition(function, imports):
    signature, config = inspect.signature(function), vars(function).get("config")
    fields = config.model_fields if config else {}
    parameters = [
        f"{name}: {union(choices(parameter.annotation, imports))}"
        + ("" if parameter.default is parameter.empty else " = ...")
        for name, parameter in signature.parameters.items()
        if name not in fields
    ] + ["*"] * bool(fields)
    for name, field in fields.items():
        mapping = ["Mapping[str, str]"] * (name == "column")
        parameters.append(f"{name}: {union([*choices(field.annotation, imports), *mapping, 'None'])} = ...")
    result = union(choices(signature.return_annotation, imports))
    return f"def {function.__name__}({', '.join(parameters)}) -> {result}: ..."


def stub():
    imports, public = {}, [getattr(rasteer, name) for name in rasteer.__all__]
    for kind in filter(inspect.isclass, public):
        choices(kind, imports)
    definitions = [definition(function, imports) for function in filter(inspect.isfunction, public)]
    # In a stub, "import X as X" makes a name public.
    lines = [f"from {imports[name]} import {name} as {name}" for name in rasteer.__all__ if name in imports]
    used = [
        name
        for name in sorted(imports.keys() - rasteer.__all__)
        if re.search(rf"\b{name}\b", "".join(definitions))
    ]
    for module in {imports[name] for name in used}:
        lines.append(f"from {module} import {', '.join(name for name in used if imports[name] == module)}")
    return "\n".join([HEAD + "\n".join(sorted(lines)), "", *definitions, ""])


if __name__ == "__main__":
    STUB.write_text(stub(), encoding="utf-8")
    subprocess.run(["ruff", "format", "--quiet", STUB], check=True)
