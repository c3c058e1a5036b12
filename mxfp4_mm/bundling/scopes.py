"""Reading a module as top-level statements, and finding the global names that each one uses."""

import ast
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.util import resolve_name
from typing import Any, NamedTuple

from mxfp4_mm.errors import InputError

Span = tuple[int, int]  # in the bytes of the source
_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda
_NAMED = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.ExceptHandler, ast.MatchAs
_COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp


class Origin(NamedTuple):
    """A module's global, or the module itself if `name` is None."""

    module: str
    name: str | None = None


Scope = dict[str, Origin | None]  # None for an ordinary local name


class Use(NamedTuple):
    origin: Origin
    spans: list[Span]  # of the name, and of each longer `name.attribute` around it
    attributes: list[str]
    shadows: set[str]  # the local names at that place
    template: str = "{}"  # what replaces the span


@dataclass
class Statement:
    node: ast.stmt
    span: Span  # with the comments above it and beside it
    defines: set[str]
    uses: list[Use] = field(default_factory=list)
    cuts: list[tuple[Span, str]] = field(default_factory=list)  # imports of joined modules
    attributes: list[tuple[int, str]] = field(default_factory=list)  # each one's place and name


def _scope_nodes(nodes: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """These nodes and all within them that belongs to the same scope."""
    for node in nodes:
        yield node
        if isinstance(node, _COMPREHENSIONS):
            yield from (n.target for n in ast.walk(node) if isinstance(n, ast.NamedExpr))
        elif not isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            yield from _scope_nodes(list(ast.iter_child_nodes(node)))


class Module:
    """`joined` says whether a module's text goes into the bundle, or stays an import."""

    def __init__(self, name: str, source: str, package: str, joined: Callable[[str], bool]) -> None:
        self.name, self.source, self._package, self._joined = name, source.encode(), package, joined
        self._lines = [0, *itertools.accumulate(map(len, self.source.splitlines(keepends=True)))]
        tree = ast.parse(source)
        self.docstring = ast.get_docstring(tree)
        self.imports: dict[str, Origin] = {}  # the global names that stand for something elsewhere
        self.libraries: list[str] = []  # the `a.b` of each `import a.b`
        self.statements: list[Statement] = []
        for node in tree.body[self.docstring is not None :]:
            if isinstance(node, ast.Import | ast.ImportFrom):
                self.imports |= self._imported(node)
                plain = isinstance(node, ast.Import)
                self.libraries += [a.name for a in node.names if plain and not a.asname]
                continue
            bound = self._bound([node])
            self.imports |= {key: origin for key, origin in bound.items() if origin}
            defines = {key for key, origin in bound.items() if not origin}
            self.statements.append(Statement(node, self._with_comments(node), defines))
            self._walk(node, [], self.statements[-1])
        self.defines = {name for statement in self.statements for name in statement.defines}

    def refuse(self, node: Any, reason: str) -> InputError:
        return InputError(f"cannot bundle {self.name}, line {node.lineno}: {reason}")

    def span(self, node: Any) -> Span:
        start, end = self._lines[node.lineno - 1], self._lines[node.end_lineno - 1]
        return start + node.col_offset, end + node.end_col_offset

    def _with_comments(self, node: ast.stmt) -> Span:
        start, end = self.span(node)
        first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ()))) - 1
        if not self.source[self._lines[node.lineno - 1] : start].strip():
            while first and re.match(rb" *#(?!!)", self.source[self._lines[first - 1] :]):
                first -= 1
            start = self._lines[first]
        beside = re.match(rb" *#[^\n]*", self.source[end:])
        return start, end + (beside.end() if beside else 0)

    def method_spans(self, statement: Statement) -> Iterator[tuple[str, Span]]:
        for node in statement.node.body if isinstance(statement.node, ast.ClassDef) else ():
            if isinstance(node, ast.FunctionDef):
                yield node.name, self._with_comments(node)

    def _imported(self, node: ast.Import | ast.ImportFrom) -> dict[str, Origin]:
        if isinstance(node, ast.Import):
            tops = (
                alias.name if alias.asname else alias.name.split(".")[0] for alias in node.names
            )
            return {a.asname or top: Origin(top) for a, top in zip(node.names, tops, strict=True)}
        if node.names[0].name == "*":
            raise self.refuse(node, f"expected the imported names, got `{ast.unparse(node)}`")
        module = resolve_name("." * node.level + (node.module or ""), self._package)
        return {alias.asname or alias.name: Origin(module, alias.name) for alias in node.names}

    def _bound(self, nodes: Sequence[ast.AST]) -> Scope:
        scope: Scope = {}
        outer: list[str] = []
        for node in _scope_nodes(nodes):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for name, origin in self._imported(node).items():
                    scope[name] = origin if self._joined(origin.module) else None
            elif isinstance(node, ast.Global | ast.Nonlocal):
                outer += node.names
            elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
                scope.setdefault(node.id, None)
            elif isinstance(node, _NAMED) and node.name:
                scope.setdefault(node.name, None)
        return {name: origin for name, origin in scope.items() if name not in outer}

    def _use(self, name: str, span: Span, scopes: list[Scope], into: Statement) -> Use | None:
        origin = next((s[name] for s in reversed(scopes) if name in s), Origin(self.name, name))
        if origin is None:
            return None
        shadows = {local for scope in scopes for local in scope if scope[local] is None}
        into.uses.append(Use(origin, [span], [], shadows))
        return into.uses[-1]

    def _use_within(self, node: ast.AST, name: str, pattern: str, *place: Any) -> None:
        """A name that has no node of its own, and that follows `pattern` in the text of `node`."""
        start, end = self.span(node)
        match = re.search(rf"{pattern}({name})(?!\w)".encode(), self.source[start:end])
        if match is None:
            raise self.refuse(node, f"cannot find where `{name}` stands")
        self._use(name, (start + match.start(1), start + match.end(1)), *place)

    def _walk_import(self, node: ast.Import | ast.ImportFrom, *place: Any) -> None:
        scopes, into = place
        imported = self._imported(node)
        joined = [self._joined(origin.module) for origin in imported.values()]
        if all(joined):
            into.cuts.append((self.span(node), "pass"))
        elif any(joined):
            raise self.refuse(node, f"expected one import for each module: `{ast.unparse(node)}`")
        else:
            for alias in node.names:
                name = alias.asname or alias.name.split(".")[0]
                if (use := self._use(name, self.span(alias), *place)) and not scopes:
                    whole = f"{alias.name}, {name}" if name != alias.name else name
                    template = f"{alias.name if alias.asname else whole} as {{}}"
                    into.uses[-1] = use._replace(template=template)

    def _walk(self, node: ast.AST, scopes: list[Scope], into: Statement) -> Use | None:
        """Record the uses within `node`, and return the one that `node` itself is."""
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.Name):
            use = self._use(node.id, self.span(node), scopes, into)
            if use and self.source[slice(*use.spans[0])] != node.id.encode():
                raise self.refuse(node, f"cannot find `{node.id}` in this f-string")
            return use
        if isinstance(node, ast.Attribute):
            into.attributes.append((self.span(node)[0], node.attr))
            if use := self._walk(node.value, scopes, into):
                use.spans.append(self.span(node))
                use.attributes.append(node.attr)
            return use
        if isinstance(node, ast.Import | ast.ImportFrom):
            self._walk_import(node, scopes, into)
        elif isinstance(node, ast.Call) and re.search("import_", ast.unparse(node.func)):
            if node.args and self._joined(str(getattr(node.args[0], "value", ""))):
                raise self.refuse(node, f"expected an import statement, got `{ast.unparse(node)}`")
        elif isinstance(node, ast.Global):
            into.defines.update(node.names)
            for name in node.names:
                self._use_within(node, name, r"[\s,]", [], into)
            if scopes:
                scopes[-1].update((name, Origin(self.name, name)) for name in node.names)
        elif isinstance(node, ast.ExceptHandler) and node.name:
            self._use_within(node, node.name, r"\bas\s+", scopes, into)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            self._use_within(node, node.name, r"(?:def|class)\s+", scopes, into)

        enclosing = [scope for scope in scopes if "<class>" not in scope]
        inner: Scope = {}
        body: list[Any] = []
        if isinstance(node, _FUNCTIONS):
            body = node.body if isinstance(node.body, list) else [node.body]
            inner = self._bound(body)
            inner |= {
                n.arg: None for n in ast.iter_child_nodes(node.args) if isinstance(n, ast.arg)
            }
        elif isinstance(node, _COMPREHENSIONS):
            first = node.generators[0]
            body = [*(c for c in children if c is not first), first.target, *first.ifs]
            inner, children = self._bound([each.target for each in node.generators]), [first.iter]
        elif isinstance(node, ast.ClassDef):
            body, inner = node.body, {"<class>": None}
        for child in children:
            if child not in body:
                self._walk(child, scopes, into)
        for child in body:
            if "<class>" in inner:  # in a class, a name is global until a statement has bound it
                if isinstance(child, ast.Assign | ast.AnnAssign) and child.value:
                    self._walk(child.value, [*enclosing, inner], into)
                    child.value = None  # type: ignore[assignment]
                inner |= self._bound([child])
            self._walk(child, [*enclosing, inner], into)
        return None
