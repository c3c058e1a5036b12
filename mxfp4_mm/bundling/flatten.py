"""Join what a module reaches into one source text, keeping each definition's own lines.

The package is taken one definition at a time, and a user's module whole. Where two globals have
one name, the package's is renamed.
"""

import ast
import builtins
import re
import sys
import textwrap
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

from mxfp4_mm.bundling.scopes import Module, Origin, Span, Statement, Use
from mxfp4_mm.errors import InputError
from mxfp4_mm.support.files import read_text

PACKAGE = "mxfp4_mm"


def module_path(name: str) -> Path | None:
    """A module's Python source, if it has one."""
    try:
        spec = getattr(sys.modules.get(name), "__spec__", None) or find_spec(name)
    except (ModuleNotFoundError, ValueError):
        return None
    origin = spec and spec.origin
    return Path(origin) if origin and origin.endswith(".py") else None


def _is_main_block(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"


class Flattener:
    """Build it, then call `text`.

    Args:
        generated: the source of modules that have no file. The last one is the root.
        whole: the users' modules to take, in order. They come just before the root.
        joined: whether a module's text goes into the bundle, or stays an import.
        replacements: globals to take in the place of others.
    """

    def __init__(
        self,
        generated: Mapping[str, str],
        whole: Sequence[str],
        joined: Callable[[str], bool],
        replacements: Mapping[Origin, Origin],
    ) -> None:
        self._generated, self._joined, self._replacements = generated, joined, replacements
        self._roots = [*whole, [*generated][-1]]
        self._modules: dict[str, Module] = {}
        self._attributes: set[str] = set()
        self._keeps_methods = bool(whole)  # a user's code may reach them in any way
        while True:  # a method that is reached may name further methods
            self.reached: dict[str, dict[int, Statement]] = defaultdict(dict)
            self._shadows: dict[Origin, set[str]] = defaultdict(set)
            for name in self._roots:
                self._take(self._module(name), None)
            seen = {
                attribute
                for name, statements in self.reached.items()
                for statement in statements.values()
                for place, attribute in statement.attributes
                if self._is_live(self._modules[name], statement, place)
            }
            if seen <= self._attributes:
                break
            self._attributes |= seen
        self.names = self._choose_names()

    def reads(self, attribute: str) -> bool:
        """Whether any code that was reached has `.attribute` in it."""
        return attribute in self._attributes

    def _is_users(self, name: str) -> bool:
        return name.split(".")[0] != PACKAGE and name not in self._generated

    def libraries(self) -> set[str]:
        """The packages that the text imports at its top."""
        return {o.module.split(".")[0] for o in self.names if o.module not in self._modules}

    def _module(self, name: str) -> Module:
        if name not in self._modules:
            source, package = self._generated.get(name), ""
            if source is None:
                if (path := module_path(name)) is None:
                    raise InputError(f"cannot bundle {name}: it has no Python source file")
                source = read_text(path, "the module")
                package = name if path.name == "__init__.py" else name.rpartition(".")[0]
            self._modules[name] = Module(name, source, package, self._joined)
        return self._modules[name]

    def _resolve(self, origin: Origin, attributes: Sequence[str] = ()) -> tuple[Origin, int]:
        """Follow imports to a definition or a library. Also say how many attributes that took."""
        taken, passed = 0, set()
        while self._joined(origin.module) or origin.module in self._generated:
            origin = self._replacements.get(origin, origin)
            if origin.name is None:
                if taken == len(attributes):
                    break
                origin, taken = Origin(origin.module, attributes[taken]), taken + 1
                continue
            module = self._module(origin.module)
            if origin.name in module.defines:
                break
            if origin.name in module.imports and origin not in passed:
                passed.add(origin)
                origin = module.imports[origin.name]
            elif (passed or taken) and module_path(f"{origin.module}.{origin.name}"):
                origin = Origin(f"{origin.module}.{origin.name}")
            else:
                break
        return origin, taken

    def _unused_methods(self, module: Module, statement: Statement) -> Iterator[Span]:
        for name, span in module.method_spans(statement):
            if not (self._keeps_methods or name in self._attributes or name[:2] == "__"):
                yield span

    def _is_live(self, module: Module, statement: Statement, place: int) -> bool:
        return not any(a <= place < b for a, b in self._unused_methods(module, statement))

    def _uses(self, module: Module, statement: Statement) -> Iterator[tuple[Use, Origin, Span]]:
        """Each use of a global other than a builtin: what it means, and the text that says so."""
        for use in statement.uses:
            origin, taken = self._resolve(use.origin, use.attributes)
            if not self._is_live(module, statement, use.spans[0][0]):
                continue
            if self._joined(origin.module) or origin.module in self._generated:
                if origin.name is None:
                    reason = f"expected `{origin.module}.name`, got the module by itself"
                    raise module.refuse(statement.node, reason)
                if origin.name not in self._module(origin.module).defines:
                    if origin.module == module.name:
                        continue
                    raise module.refuse(statement.node, f"{origin.module} has no {origin.name}")
            yield use, origin, use.spans[taken]

    def _take(self, module: Module, name: str | None) -> None:
        """Reach the statements that define `name`, or all of them if it is None."""
        everything = name is None or self._is_users(module.name)
        if everything and module.name not in self.reached:
            self.reached[module.name] = {}
            for origin, _ in map(self._resolve, module.imports.values()):
                if not self._joined(origin.module):
                    self._shadows[origin] |= set()  # it may be imported for its effect alone
                elif self._is_users(origin.module):
                    self._take(self._module(origin.module), None)
        for index, statement in enumerate(module.statements):
            wanted = not _is_main_block(statement.node) if everything else name in statement.defines
            if wanted and index not in self.reached[module.name]:
                self.reached[module.name][index] = statement
                for use, origin, _ in self._uses(module, statement):
                    self._shadows[origin] |= use.shadows
                    if origin.module in self._modules:
                        self._take(self._modules[origin.module], origin.name)

    def _choose_names(self) -> dict[Origin, str]:
        """The root keeps its names, then the libraries, then the users' modules."""
        aliases = {o: n for module in self._modules.values() for n, o in module.imports.items()}

        def rank(origin: Origin) -> tuple[int, str]:
            is_library = origin.module not in self._modules
            order = (
                origin.module == self._roots[-1],
                is_library,
                self._is_users(origin.module),
                True,
            )
            return order.index(True), repr(origin)

        names: dict[Origin, str] = {}
        taken = set(vars(builtins))
        for origin in sorted(self._shadows, key=rank):
            name = origin.name or (aliases[origin] if "." in origin.module else origin.module)
            while name in taken or name in self._shadows[origin]:
                name += "_"
            names[origin] = name
            taken.add(name)
        return names

    def _statement_text(self, module: Module, statement: Statement) -> str:
        edits = [(span, "") for span in self._unused_methods(module, statement)]
        edits += [cut for cut in statement.cuts if self._is_live(module, statement, cut[0][0])]
        for use, origin, span in self._uses(module, statement):
            if use.template == "{}" or self.names[origin] != use.origin.name:
                edits.append((span, use.template.format(self.names[origin])))
        parts, (place, end) = [], statement.span
        for (start, stop), text in sorted(edits):
            parts += [module.source[place:start].decode(), "\0" if text in ("", "pass") else text]
            parts[-1] += "pass" if text == "pass" else ""
            place = stop
        text = "".join(parts) + module.source[place:end].decode()
        text = re.sub(r"\n+\0(?!pass)", "", text)  # a method
        # An import that another statement of its block follows.
        text = re.sub(r"(?m)^( +)\0pass\n+(?=\1\S)", "", text)
        return text.replace("\0", "")

    def _section(self, name: str) -> str:
        module, text, previous = self._modules[name], "", None
        for index, statement in sorted(self.reached[name].items()):
            is_block = isinstance(statement.node, ast.FunctionDef | ast.ClassDef)
            gap = module.source[module.statements[index - 1].span[1] : statement.span[0]]
            text += "\n" * (3 if is_block or previous else 1 if gap == b"\n" and text else 2)
            text += self._statement_text(module, statement)
            previous = is_block
        # A plug-in goes in whole. Our own docstrings describe modules that are here only in part.
        docstring = None if name.startswith(f"{PACKAGE}.") else module.docstring
        title = f"---- {name} ----\n{docstring or ''}".strip()
        return "\n".join(f"# {line}".rstrip() for line in title.splitlines()) + text

    def _imports(self, origins: Collection[Origin]) -> str:
        lines, members = set(), defaultdict(list)
        dotted = {library for name in self.reached for library in self._modules[name].libraries}
        for origin in origins:
            short, name = origin.name or origin.module, self.names[origin]
            entry = short if name == short else f"{short} as {name}"
            if origin.name:
                members[origin.module].append(entry)
            else:
                lines |= {entry, *(each for each in dotted if each.startswith(f"{short}."))}
        by_library = [(line, f"import {line}") for line in sorted(lines)]
        by_library += [
            (m, f"from {m} import {', '.join(sorted(members[m]))}") for m in sorted(members)
        ]
        groups = defaultdict(list)
        for library, line in by_library:
            groups[re.split("[. ]", library)[0] not in sys.stdlib_module_names].append(line)
        return "\n\n".join("\n".join(groups[key]) for key in sorted(groups))

    def _in_import_order(self, name: str, order: dict[str, bool]) -> None:
        if name not in order and name in self._modules:
            order[name] = False
            for origin, _ in map(self._resolve, self._modules[name].imports.values()):
                self._in_import_order(origin.module, order)
            del order[name]
            order[name] = True

    def text(self, preamble: str, optional: str) -> str:
        """The package's modules that need the library `optional` are defined only where it is."""
        order: dict[str, bool] = {}
        for name in [*self._roots, *self.reached]:
            self._in_import_order(name, order)
        names = [name for name in order if self.reached.get(name)]
        users = [name for name in names if self._is_users(name)]
        own = [name for name in names if name not in (*users, *self._generated)]
        guarded: list[str] = []
        for name in own:
            origins = (self._resolve(each)[0] for each in self._modules[name].imports.values())
            if any(o.module.split(".")[0] == optional or o.module in guarded for o in origins):
                guarded.append(name)

        if guarded:
            finder = self.names.setdefault(Origin("importlib.util", "find_spec"), "find_spec")
        libraries = [origin for origin in self.names if origin.module not in self._modules]
        future = [origin for origin in libraries if origin.module == "__future__"]
        wanted = {origin for name in users for origin in self._modules[name].imports.values()}
        late = [o for o in libraries if o.module.split(".")[0] == optional and o not in wanted]
        early = [origin for origin in libraries if origin not in (*future, *late)]
        early = [o for o in early if f"import {self.names[o]}\n" not in preamble]
        parts = ["\n\n".join(filter(None, [self._imports(future), preamble, self._imports(early)]))]
        parts += [self._section(name) for name in own if name not in guarded]
        if guarded:
            block = "\n\n\n".join([self._imports(late), *map(self._section, guarded)]).lstrip()
            parts.append(f'if {finder}("{optional}"):\n' + textwrap.indent(block, "    "))
        *tables, root = self._generated
        parts += map(self._section, [*(name for name in tables if name in names), *users, root])
        return "\n\n\n".join(parts) + "\n"
