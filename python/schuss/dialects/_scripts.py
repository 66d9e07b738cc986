"""Finds the command line that a shell script launches, by parsing it. Nothing is run.

A word that is only a variable or an array stands for what the script itself has assigned to that. The
environment, arithmetic and the output of commands stay text.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from schuss.dialects._flags import Conditional, has_flags, read_flags
from schuss.dialects._limits import MAX_DEPTH, MAX_VALUES, TOO_DEEP, TOO_MANY

_REFERENCE = re.compile(r"\$(\w+)|\$\{(\w+)(\[[@*]\])?\}")
_FLAG_WITH_VALUE = re.compile(r"--[\w.-]+=")
# What lies inside these may or may not run.
_BRANCHES = (
    *("if_statement", "elif_clause", "else_clause", "case_item", "do_group", "function_definition"),
    *("list", "subshell"),
)

Branch = tuple[int, ...]  # The branches around a place in the script, outermost first.


class _Word(NamedTuple):
    text: str
    branch: Branch  # Where it was assigned.


def read_script(text: str) -> list[str]:
    """The words of the command with the most flags. Without one, those of all the variables with flags."""
    script = _Script()
    script.visit(Parser(Language(tree_sitter_bash.language())).parse(text.encode()).root_node, (), 0)
    commands = [words for words in script.commands if _flags(words)]
    held = [_seen_from((), words) for words in script.variables.values() if _flags(w.text for w in words)]
    launch = max(commands, key=lambda words: len(_flags(words)), default=None)
    if launch is None:
        return [word for words in held for word in words]
    flags, _ = read_flags(launch)
    unsettled: set[str] = set()
    for other in commands:
        if 2 * len(flags.keys() & _flags(other)) > len(flags):  # Another way to launch the run.
            others, _ = read_flags(other)
            unsettled |= {flag for flag in flags | others if str(flags.get(flag)) != str(others.get(flag))}
    return [*launch, *map(Conditional, sorted(unsettled))]


def _flags(words: Iterable[str]) -> set[str]:
    return {word.partition("=")[0] for word in words if word.startswith("--")}


def _seen_from(branch: Branch, words: list[_Word]) -> list[str]:
    return [
        word.text if word.branch == branch[: len(word.branch)] else Conditional(word.text) for word in words
    ]


def _text(node: Node | None) -> str:
    return node.text.decode(errors="replace") if node and node.text else ""


def _unquoted(text: str) -> str:
    """Double quotes inside single ones stay, and so do escaped ones: a value may be JSON."""
    return re.sub(r"""'([^']*)'|\\(")|["']""", r"\1\2", text.replace("\\\n", ""))


class _Script:
    def __init__(self) -> None:
        self.variables: dict[str, list[_Word]] = {}
        self.commands: list[list[str]] = []
        self._count = 0

    def visit(self, node: Node, branch: Branch, depth: int) -> None:
        if depth > 2 * MAX_DEPTH:
            raise ValueError(TOO_DEEP)
        is_broken = node.is_error or (node.has_error and node.type in ("variable_assignment", "command"))
        if is_broken and has_flags(_text(node)):
            raise ValueError(
                f"It cannot be parsed as a shell script from line {node.start_point.row + 1} on."
            )
        if node.type == "variable_assignment":
            self._assign(node, branch)
        elif node.type == "command":
            self._command(node, branch)
        elif node.type == "variable_name":  # As that of a loop or in arithmetic, which may change it.
            self.variables.pop(_text(node), None)
        elif node.type not in ("simple_expansion", "expansion"):
            for child in node.named_children:
                # The `then` part is not around the `else` part.
                is_other_way = child.type in ("elif_clause", "else_clause")
                inner = branch[:-1] if is_other_way else branch
                self.visit(child, (*inner, child.id) if child.type in _BRANCHES else inner, depth + 1)

    def _assign(self, node: Node, branch: Branch) -> None:
        name, value = _text(node.child_by_field_name("name")), node.child_by_field_name("value")
        items = [] if value is None else value.named_children if value.type == "array" else [value]
        words = self._words(items, branch)
        if "[" in name:  # One item of an array, whose place in it is not followed.
            name, branch = name.partition("[")[0], (node.id,)
            words = [_Word(word.text, branch) for word in words]
        before = self.variables.get(name, [])
        if all(child.type != "+=" for child in node.children):
            # Earlier words are gone for sure only if this branch is taken whenever theirs is.
            before = [_Word(word.text, (node.id,)) for word in before if word.branch[: len(branch)] != branch]
        self._spend(len(before))
        self.variables[name] = before + words

    def _command(self, node: Node, branch: Branch) -> None:
        parts = [child for child in node.named_children if child.type != "variable_assignment"]
        words = _seen_from(branch, self._words(parts, branch))
        if self.commands and _text(parts[0] if parts else None).startswith("-"):
            self.commands[-1] += words  # A line of flags after a comment, or after a lost backslash.
        elif words[:1] not in (["echo"], ["printf"]):
            self.commands.append(words)

    def _words(self, nodes: list[Node], branch: Branch) -> list[_Word]:
        words: list[_Word] = []
        for node in nodes:
            text = "" if node.type == "comment" else _unquoted(_text(node))
            is_value = bool(words) and words[-1].text.startswith("--") and not text.startswith("--")
            is_whole = (
                text.startswith(("$(", "`"))
                or (is_value and not _REFERENCE.match(text))
                or _FLAG_WITH_VALUE.match(_text(node))
            )
            for part in [text] if text and is_whole else text.replace('"', "").split():
                flag, equals, value = part.partition("=")
                for piece in (flag, value) if equals and part.startswith("--") else (part,):
                    words += self._substituted(piece, branch)
        return words

    def _substituted(self, text: str, branch: Branch) -> list[_Word]:
        found = _REFERENCE.fullmatch(text)
        words = self.variables.get(found[1] or found[2]) if found else None
        if words is None:
            words = [_Word(text, branch)]
        self._spend(len(words))
        # A copy that is made in a branch depends on that branch too.
        return [_Word(w.text, branch) if w.branch == branch[: len(w.branch)] else w for w in words]

    def _spend(self, words: int) -> None:
        self._count += words
        if self._count > MAX_VALUES:
            raise ValueError(TOO_MANY)
