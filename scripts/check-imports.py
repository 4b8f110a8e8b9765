#!/usr/bin/env python3
"""Fails if modules of a crate import each other, or a module of core imports from a higher layer.

The layers are those of the diagram in CONTRIBUTING.md. An import counts for the file that defines the
item, so re-exports hide nothing. Test modules, comments and strings are ignored.
"""

import graphlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

type ModulePath = tuple[str, ...]

ROOT = Path(__file__).resolve().parent.parent
CRATE_PATTERNS = ("core", "transport-*", "store-*", "claim-check", "cli", "macros")

COMMENT_OR_LITERAL = re.compile(
    r"""//[^\n]*|r(#*)".*?"\1|"(?:\\.|[^"\\])*"|'(?:\\.[^']*|[^'\\])'""", re.DOTALL
)
TEST_ITEM = re.compile(
    r"^#\[cfg\(test\)\]\n(?:[^\n]*;\n|.*?^\}\n)", re.DOTALL | re.MULTILINE
)
INLINE_MODULE = re.compile(r"^mod \w+ \{\n.*?^\}\n", re.DOTALL | re.MULTILINE)
USE = re.compile(r"^( *)(pub(?:\([^)]*\))? )?use ([^;]*);", re.MULTILINE)
INLINE_PATH = re.compile(r"\b(?:crate|super)(?:::\w+)+")


def expand_use(tree: str, prefix: ModulePath = ()) -> Iterator[tuple[ModulePath, str]]:
    """Yields each path of a `use` tree, with the name that it is bound to."""
    depth, start = 0, 0
    for index, character in enumerate(tree + ","):
        depth += (character == "{") - (character == "}")
        if character != "," or depth:
            continue
        item, start = tree[start:index].strip(), index + 1
        head, brace, rest = item.partition("{")
        text, _, alias = head.partition(" as ")
        path = prefix + tuple(p for p in re.findall(r"\w+|\*", text) if p != "self")
        if brace:
            yield from expand_use(rest[:-1], path)
        elif item:
            yield path, alias or path[-1]


class Crate:
    """The modules of one crate, and the paths that each of them imports."""

    def __init__(self, source_directory: Path) -> None:
        self.paths: dict[ModulePath, list[ModulePath]] = {}
        self.bindings: dict[tuple[ModulePath, str], ModulePath] = {}
        self.read_module(source_directory / "lib.rs", ())

    def read_module(self, file: Path, module: ModulePath) -> None:
        code = TEST_ITEM.sub("", COMMENT_OR_LITERAL.sub("", file.read_text()))
        # In an inline module, `super` is the file itself.
        code = INLINE_MODULE.sub(lambda match: match[0].replace("super::", ""), code)
        paths = self.paths[module] = []
        for indent, visibility, tree in USE.findall(code):
            for path, name in expand_use(tree):
                if not indent:
                    self.bindings[module, name] = path
                if not visibility:
                    paths.append(path)
        code = USE.sub("", code)
        paths += [tuple(path.split("::")) for path in INLINE_PATH.findall(code)]
        directory = (
            file.with_suffix("") if file.stem not in ("lib", "mod") else file.parent
        )
        for child in re.findall(r"^(?:pub\S* )?mod (\w+);", code, re.MULTILINE):
            uses = re.findall(rf"(?<![\w:]){child}::(\w+)", code)
            paths += [(child, name) for name in uses]
            child_file = directory / f"{child}.rs"
            if not child_file.exists():
                child_file = directory / child / "mod.rs"
            self.read_module(child_file, (*module, child))

    def resolve_path(self, module: ModulePath, path: ModulePath) -> ModulePath | None:
        """Returns the module that defines the item at `path`, or None for another crate."""
        for index, name in enumerate(path):
            if name in ("crate", "super"):
                module = module[:-1] if name == "super" else ()
            elif (*module, name) in self.paths:
                module = (*module, name)
            elif index == 0:
                return None
            elif (module, name) in self.bindings:
                return self.resolve_path(module, self.bindings[module, name])
            else:
                break
        return module

    def list_imports(self) -> Iterator[tuple[ModulePath, ModulePath]]:
        for module, paths in self.paths.items():
            for target in {self.resolve_path(module, path) for path in paths}:
                if target is not None and target != module:
                    yield module, target


def find_cycles(crate: Crate) -> Iterator[str]:
    """In each directory, a subdirectory counts as one module, and so does the parent's own file."""
    graphs: dict[ModulePath, dict[str, set[str]]] = defaultdict(
        lambda: defaultdict(set)
    )
    for source, target in crate.list_imports():
        source, target = (*source, "self"), (*target, "self")
        depth = next(
            i for i, pair in enumerate(zip(source, target)) if pair[0] != pair[1]
        )
        graphs[source[:depth]][target[depth]].add(source[depth])
    for parent, graph in graphs.items():
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            yield f"import cycle in {'::'.join(('crate', *parent))}: {' -> '.join(error.args[1])}"


def find_layer_violations(core: Crate) -> Iterator[str]:
    guide = (ROOT / "CONTRIBUTING.md").read_text()
    rows = re.findall(r"^\d +\w[\w ]*? {2,}([\w, ]+)$", guide, re.MULTILINE)
    order = [name for row in reversed(rows) for name in row.split(", ")]
    actual = sorted(module[0] for module in core.paths if len(module) == 1)
    if sorted(order) != actual:
        yield f"the layers in CONTRIBUTING.md must list exactly these modules: {', '.join(actual)}"
        return
    for source, target in core.list_imports():
        if source and target and order.index(source[0]) < order.index(target[0]):
            yield f"{'::'.join(source)} imports {'::'.join(target)}, which CONTRIBUTING.md puts above it"


def main() -> None:
    problems: list[str] = []
    for directory in (
        path for pattern in CRATE_PATTERNS for path in ROOT.glob(pattern)
    ):
        crate = Crate(directory / "src")
        found = list(find_cycles(crate))
        if directory.name == "core":
            found += find_layer_violations(crate)
        problems += [f"{directory.name}: {problem}" for problem in found]
    if problems:
        sys.exit("\n".join([*problems, "Move the shared item to a lower module."]))


if __name__ == "__main__":
    main()
