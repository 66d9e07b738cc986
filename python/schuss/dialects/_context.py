"""What a dialect knows besides its config."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from schuss.dialects._section import Options, Section

T = TypeVar("T")

_MAX_NAMES = 20


class Context:
    """The caller's keywords, and the warnings so far.

    A dialect takes the keywords that it must know while it translates: floors become ratios of `lr`, and
    lengths follow from `total_steps`. Those that it leaves are applied to the finished recipe.
    """

    def __init__(self, keywords: Mapping[str, Any], folder: Path, fp16: bool | None) -> None:
        self.keywords = keywords
        self.auto = keywords  # What fills DeepSpeed's "auto".
        self.folder = folder
        self.fp16 = fp16  # Whether the parameters are float16, if known.
        self.warnings: dict[str, None] = {}
        self._taken = Section(keywords)

    def lr(self, configured: float | None) -> Any:
        return self._taken.number("lr") if "lr" in self._taken else configured

    def warmup(self, configured: T) -> T | int:
        """In steps."""
        steps = self.warmup_steps()
        return configured if steps is None else steps

    def like(self, configured: Options) -> Options:
        """For options that do not stand at the top level of the recipe, where the keywords would go."""
        return configured | self._taken.like(configured)

    def total_steps(self) -> int | None:
        return self._taken.count("total_steps", None, low=1)  # type: ignore[no-any-return]

    def warmup_steps(self) -> int | None:
        return self._taken.count("warmup_steps", None)  # type: ignore[no-any-return]

    def resume_step(self) -> int | None:
        return self._taken.count("resume_step", None)  # type: ignore[no-any-return]

    def keywords_left(self) -> Options:
        left = {key: self.keywords[key] for key in self._taken.unread()}
        if left.pop("resume_step", None) is not None:
            self.warnings["resume_step has no effect without OLMo's 'reset_optimizer_state'."] = None
        return left

    def warn(self, section: Section, key: str | None, why: str) -> None:
        self.warnings[f"'{section.name(key)}' {why}"] = None

    def warn_of_keywords(self, section: Section, key: str | None, why: str, *keywords: str) -> None:
        """For the keywords that a part of the config is out of the reach of."""
        for keyword in keywords:
            if self.keywords.get(keyword) is not None:
                self.warn(section, key, f"{why}, which the keyword {keyword} leaves alone.")

    def warn_of_unread(self, section: Section) -> None:
        """For a section in which the source ignores unknown keys."""
        section.check_typos()
        for key in section.unread():
            self.warn(section, key, "has no effect.")

    def warn_of_unknown(self, section: Section, harmless: str) -> None:
        """For a section that has the training loop's keys too. `harmless` lists those that are known."""
        section.pass_over_harmless(harmless)
        section.check_typos()
        # OmegaConf would resolve each value that is looked at.
        is_plain = isinstance(section.data, dict)
        empty = {key for key, value in section.data.items() if value is None} if is_plain else set()
        self.warn_of_names([section.name(key) for key in section.unread() if key not in empty])

    def warn_of_names(self, unknown: list[str]) -> None:
        if not unknown:
            return
        names = ", ".join(f"'{name[:80]}'" for name in unknown[:_MAX_NAMES])
        more = f" and {len(unknown) - _MAX_NAMES:,} more" if len(unknown) > _MAX_NAMES else ""
        message = f"Not known, so not read: {names}{more}. Give what bears on the optimizer as a keyword."
        self.warnings[message] = None

    def warn_of_fresh_state(self, section: Section, key: str, asked_for: bool) -> None:
        if asked_for:
            self.warn(section, key, "is left to the training loop: do not load the optimizer's state.")

    def spelling(self, section: Section, key: str, *older: str) -> str:
        """Which name of a key the section uses."""
        used = section.only_one(key, *older) or key
        if used != key:
            self.warn(section, used, f"is an old spelling of '{key}'.")
        return used
