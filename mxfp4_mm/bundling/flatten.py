"""Join modules of this package into one source text, keeping each one's own lines."""

import ast
import textwrap
from collections.abc import Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from importlib.util import find_spec
from pathlib import Path

from mxfp4_mm.errors import InputError

_PACKAGE = "mxfp4_mm"


def _is_internal(name: str | None) -> bool:
    return (name or "").split(".")[0] == _PACKAGE


def _module_source(name: str) -> str:
    spec = find_spec(name)
    if spec is None or spec.origin is None:
        raise InputError(f"cannot bundle {name}: there is no such module")
    return Path(spec.origin).read_text(encoding="utf-8")


def _bound_names(statements: Sequence[ast.AST]) -> Iterator[str]:
    """The global names that these statements define, imports aside."""
    for node in statements:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif not isinstance(node, ast.comprehension | ast.Lambda):
            yield from _bound_names(list(ast.iter_child_nodes(node)))


class _Module:
    """One module's text without its imports, and what those imports were."""

    def __init__(self, name: str, left_out: tuple[str, ...]) -> None:
        self.name = name
        source = _module_source(name)
        tree = ast.parse(source)
        self.names = dict.fromkeys(_bound_names(tree.body), name)  # each one's origin
        self.needs: list[str] = []  # imported at the top, so they must come first
        self.uses: list[str] = []  # imported inside functions
        self.imports: list[str] = []  # of other libraries
        lines: list[str | None] = [*source.splitlines()]
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                new = self._take_import(node, node in tree.body, left_out)
                if new is not None:
                    span = range(node.lineno - 1, node.end_lineno or node.lineno)
                    lines[span.start : span.stop] = [new or None] + [None] * (len(span) - 1)
        if docstring := ast.get_docstring(tree):
            end = tree.body[0].end_lineno or 1
            lines[:end] = [f"# {line}".rstrip() for line in docstring.splitlines()]
        self.text = "\n".join(line for line in lines if line is not None)

    def _take_import(
        self, node: ast.Import | ast.ImportFrom, on_top: bool, left_out: tuple[str, ...]
    ) -> str | None:
        """What replaces the statement; None keeps it."""
        source = node.module if isinstance(node, ast.ImportFrom) else None
        if (
            getattr(node, "level", 0)
            or source == _PACKAGE
            or any(alias.name == "*" for alias in node.names)
            or any(a.asname if _is_internal(source) else _is_internal(a.name) for a in node.names)
        ):
            raise InputError(
                f"cannot bundle {self.name}, line {node.lineno}: "
                f"expected `from {_PACKAGE}.module import name`, got `{ast.unparse(node)}`"
            )
        if source and _is_internal(source):
            if not source.startswith(left_out):
                (self.needs if on_top else self.uses).append(source)
                return ""
            if on_top:
                raise InputError(f"cannot bundle {self.name}: it imports {source} at the top")
            return " " * node.col_offset + f'raise ImportError("{source} is not in a bundle")'
        if not on_top:
            return None
        for alias in node.names:
            one = ast.ImportFrom(source, [alias], 0) if source else ast.Import([alias])
            self.imports.append(ast.unparse(one))
            whole = alias.name if source or alias.asname else alias.name.split(".")[0]
            self.names[alias.asname or whole] = f"{source}.{whole}" if source else whole
        return ""


def flatten(roots: Sequence[str], left_out: tuple[str, ...], optional: str) -> str:
    """The text of `roots` and all that they import, but for modules that start with `left_out`.

    Modules that need the library `optional` go last, and are defined only where it is installed.
    """
    modules: dict[str, _Module] = {}
    waiting = list(roots)
    while waiting:
        if (name := waiting.pop(0)) not in modules:
            modules[name] = _Module(name, left_out)
            waiting += modules[name].needs + modules[name].uses
    try:
        order = TopologicalSorter({name: module.needs for name, module in modules.items()})
        ordered = [modules[name] for name in order.static_order()]
    except CycleError as error:
        raise InputError(f"cannot bundle an import cycle: {' -> '.join(error.args[1])}") from error

    origins: dict[str, str] = {}
    guarded: list[_Module] = []
    for module in ordered:
        for name, origin in module.names.items():
            if origins.setdefault(name, origin) != origin:
                raise InputError(f"cannot bundle: {origins[name]} and {origin} both define {name}")
        direct = any(line.split()[1].split(".")[0] == optional for line in module.imports)
        if direct or any(modules[need] in guarded for need in module.needs):
            guarded.append(module)

    def join(group: list[_Module]) -> str:
        imports = {line for module in group for line in module.imports}
        parts = ["\n".join(sorted(imports, key=lambda line: (line.startswith("from"), line)))]
        parts += [f"# ---- {module.name} ----\n{module.text}" for module in group]
        return "\n\n\n".join(parts)

    text = "import importlib.util\n" + join([module for module in ordered if module not in guarded])
    if guarded:
        text += f'\n\n\nif importlib.util.find_spec("{optional}"):\n'
        text += textwrap.indent(join(guarded), "    ")
    return text
