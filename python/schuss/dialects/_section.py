"""Reads the keys of a config by their types, and finds the keys that nobody read."""

import difflib
import fnmatch
import math
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

Options = dict[str, Any]
Keys = tuple[str | int, ...]
T = TypeVar("T")

_REQUIRED: Any = object()
_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?[\d_]*|\.\d[\d_]*)([eE][-+]?\d+)?", re.ASCII)
_TYPO_SIMILARITY = 0.86  # One slip in eight letters or so. Distinct keys of real configs lie further apart.
_OPTIMIZER_WORD = re.compile(
    r"(?<![a-z])(lr|wd|optim|optimizer|adam|muon|decay|momentum|clip|warmup|scheduler|learning)(?![a-z])"
)

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80
_brief.maxlevel = 2


def is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def as_number(value: object) -> float | None:
    """A finite number, or text that spells one: YAML 1.1 reads 1e-4 as text. A bool is no number."""
    if isinstance(value, str):
        value = value.strip().replace("_", "") if _NUMBER.fullmatch(value.strip()) else None
    elif isinstance(value, bool):
        return None
    try:
        number = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def _as_text(value: object) -> str | None:
    return value if isinstance(value, str) else None


def suggestion(word: str, candidates: Iterable[str]) -> str:
    names = sorted(candidates)
    near = _nearest(word, names, 0.7)
    return f"Did you mean '{near}'?" if near else f"Choose from: {', '.join(names)}."


def _nearest(word: str, candidates: Iterable[str], similarity: float) -> str | None:
    def plain(text: str) -> str:
        return text[:100].lower().replace("-", "_").strip("_ ")

    spellings = {plain(name): name for name in candidates}
    near = difflib.get_close_matches(plain(word), spellings, n=1, cutoff=similarity)
    return spellings[near[0]] if near else None


def config_error(message: str, missing_key: str | None) -> ValueError:
    """As the engine raises it: `missing_key` is a keyword that the caller can add to mend it."""
    error = ValueError(message)
    vars(error)["missing_key"] = missing_key
    return error


class Section:
    """One dictionary of a config, or one list with positions for keys.

    A reader without a default requires its key. A null counts as absent, unless a number would silently take
    its place. `resolve` may replace each value as it is read.
    """

    def __init__(
        self, data: Mapping[Any, Any], keys: Keys = (), resolve: Callable[[Keys, Any], Any] | None = None
    ) -> None:
        self.data = data
        self.keys = keys
        self._resolve = resolve
        self._asked: set[str | int] = set()

    def name(self, key: str | int | None = None) -> str:
        keys = self.keys if key is None else (*self.keys, key)
        return "".join(f"[{k}]" if isinstance(k, int) else f".{k}" for k in keys).lstrip(".")

    def fail(self, key: str | int | None, why: str, missing_key: str | None = None) -> NoReturn:
        raise config_error(f"'{self.name(key)}' {why}", missing_key)

    def __contains__(self, key: str | int) -> bool:
        return self.get(key) is not None

    def get(self, key: str | int) -> Any:
        self._asked.add(key)
        value = self.data.get(key)
        return self._resolve((*self.keys, key), value) if self._resolve else value

    def number(self, key: str | int, default: Any = _REQUIRED, low: float = 0, high: float = math.inf) -> Any:
        def convert(value: object) -> float | None:
            number = as_number(value)
            return number if number is not None and low <= number <= high else None

        bounds = f" from {low:g} to {high:g}" if high < math.inf else f" >= {low:g}"
        return self._read(key, default, convert, "a number" + (bounds if low > -math.inf else ""))

    def positive(self, key: str | int, default: Any = _REQUIRED) -> Any:
        def convert(value: object) -> float | None:
            number = as_number(value)
            return number if number is not None and number > 0 else None

        return self._read(key, default, convert, "a number > 0")

    def clipping(self, key: str, default: float) -> float | None:
        """A threshold of clipping. Both 0 and a null turn that off, and give None."""
        return self.number(key, None if key in self.data else default) or None

    def count(self, key: str | int, default: Any = _REQUIRED, low: int = 0) -> Any:
        def convert(value: object) -> int | None:
            number = as_number(value)
            return (
                int(number) if number is not None and number.is_integer() and low <= number < 2**53 else None
            )

        return self._read(key, default, convert, f"a whole number >= {low}")

    def flag(self, key: str, default: Any = False) -> Any:
        words = {"true": True, "1": True, "false": False, "0": False}
        return self._read(key, default, lambda value: words.get(str(value).strip().lower()), "true or false")

    def text(self, key: str | int, default: Any = _REQUIRED) -> Any:
        return self._read(key, default, _as_text, "text")

    def choice(
        self, key: str, names: Iterable[str], default: Any = _REQUIRED, *, lacking: Iterable[str] = ()
    ) -> Any:
        """The one of `names` that the value spells, in any letter case.

        `lacking` are the further names that the config's own codebase takes.
        """
        spellings = {name.lower(): name for name in names}
        if key not in self and default is not _REQUIRED:
            return default
        word = self._read(key, _REQUIRED, _as_text, f"one of {', '.join(spellings.values())}").strip()
        if word.lower() in map(str.lower, lacking):
            offered = ", ".join(spellings.values())
            self.fail(key, f"is {word}, which schuss does not have. Choose from: {offered}.")
        if word.lower() not in spellings:
            self.fail(key, f"cannot be {_brief.repr(word)}. {suggestion(word, spellings.values())}")
        return spellings[word.lower()]

    def section(self, key: str | int, required: bool = False) -> "Section":
        """The dictionary under `key`. An absent one is empty."""
        default = _REQUIRED if required else {}
        data = self._read(key, default, lambda v: v if isinstance(v, Mapping) else None, "a dictionary")
        return Section(data, (*self.keys, key), self._resolve)

    def each(self, key: str, read: Callable[["Section", int], T], default: Any = _REQUIRED) -> Any:
        """The list under `key`, with each item read by `read`. A lone item is a list of one."""
        if key not in self and default is not _REQUIRED:
            return default
        values = self._read(key, _REQUIRED, lambda v: v if is_list(v) else [v], "a list")
        items = Section(dict(enumerate(values)), (*self.keys, key), self._resolve)
        return [read(items, position) for position in range(len(values))]

    def sections(self, key: str, default: Any = _REQUIRED) -> list["Section"]:
        return list(self.each(key, lambda items, i: items.section(i, required=True), default))

    def pair(self, key: str, default: Any = _REQUIRED) -> Any:
        value = self.get(key)
        if value is not None and not (is_list(value) and len(value) == 2):
            self._refuse(key, value, "a list of two numbers")
        return self.each(key, Section.number, default)

    def like(self, defaults: Options) -> Options:
        """Those keys of `defaults` that are there, each read as its default's type says. Text is left out."""
        readers: dict[type, Callable[[str], Any]] = {
            bool: self.flag,
            int: self.count,
            float: lambda key: self.number(key, low=-math.inf),
            list: self.pair,
        }
        keys = [key for key, default in defaults.items() if type(default) in readers]
        self.pass_over(*keys)
        # An empty flag keeps its default, while an empty number is refused by its reader.
        there = [key for key in keys if (key in self if type(defaults[key]) is bool else key in self.data)]
        return {key: readers[type(defaults[key])](key) for key in there}

    def only_one(self, *keys: str) -> str | None:
        """Which of some keys that exclude each other is there."""
        present = [key for key in keys if key in self]
        if len(present) > 1:
            self.fail(present[0], f"and '{present[1]}' exclude each other. Keep one.")
        return present[0] if present else None

    def pass_over(self, *keys: str) -> None:
        """Accepts keys that do not bear on the update."""
        self._asked.update(keys)

    def pass_over_harmless(self, harmless: str) -> None:
        """Accepts the keys that a list of names and globs has. No glob covers a key that sounds like ours."""
        names = harmless.split()
        family = re.compile("|".join(fnmatch.translate(name) for name in names if "*" in name) or "$^")
        for key in self.unread():
            if key in names or (family.match(key) and not _OPTIMIZER_WORD.search(key)):
                self.pass_over(key)

    def refuse_if(self, key: str, asked_for: bool, what: str) -> None:
        if asked_for:
            self.fail(key, f"asks for {what}, which schuss does not have. Remove it to train without.")

    def unread(self) -> list[str]:
        return [str(key) for key in self.data if key not in self._asked]

    def check_all_read(self) -> None:
        for key in self.unread():
            self.fail(key, f"is not a known key. {suggestion(key, map(str, self._asked))}")

    def check_typos(self) -> None:
        """For a section with keys that are not ours: refuses only misspellings of keys that are missing."""
        missing = [str(key) for key in self._asked if key not in self.data]
        for key in self.unread():
            if near := _nearest(key, missing, _TYPO_SIMILARITY):
                self.fail(key, f"is not a known key. Did you mean '{near}'?")

    def _read(self, key: str | int, default: Any, convert: Callable[[Any], Any], wanted: str) -> Any:
        value = self.get(key)
        if value is None:
            if key in self.data and type(default) in (int, float):
                self.fail(key, f"is empty. Give {wanted}, or remove the key to get {default:g}.")
            if default is not _REQUIRED:
                return default
            near = _nearest(str(key), self.unread(), 0.8)
            self.fail(
                key,
                f"is missing. Is '{near}' a misspelling of it?" if near else f"is missing. Give {wanted}.",
            )
        converted = convert(value)
        if converted is None:
            self._refuse(key, value, wanted)
        return converted

    def _refuse(self, key: str | int, value: object, wanted: str) -> NoReturn:
        shown = _brief.repr(value)
        hint = " Variables are not expanded: write the value itself." if "$" in shown else ""
        self.fail(key, f"must be {wanted}, but is {shown}.{hint}")
