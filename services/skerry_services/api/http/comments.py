"""The protos' comments. Descriptors leave them out, but the stubs' type files have them."""

import ast
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path

from skerry import v1


def comment(full_name: str) -> str:
    """Of a service, method, message or field, such as `skerry.v1.Sandbox.name`."""
    return _comments().get(full_name, "")


@cache
def _comments() -> dict[str, str]:
    return {
        name: " ".join(text.split())
        for path in Path(v1.__file__).parent.glob("*.pyi")
        for name, text in _documented(ast.parse(path.read_bytes()).body, v1.__name__)
    }


def _documented(body: list[ast.stmt], scope: str) -> Iterator[tuple[str, str]]:
    for node in body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            name = f"{scope}.{node.name.removesuffix('Stub')}"
            if text := ast.get_docstring(node):
                yield name, text
            yield from _documented(node.body, name)
    for pair in pairwise(body):
        match pair:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                yield f"{scope}.{name}", text
