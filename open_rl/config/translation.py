"""The interface of `like`: each peer turns its own flags into our settings, by working on a `Translation`."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from open_rl.errors import InputError
from open_rl.settings import convert


class Fixed(NamedTuple):
    """A peer's flag that changes what is learned, and of which we have one value. None means that it must be unset."""

    value: Any
    advice: str


@dataclass
class Translation:
    """What the user has given, on its way from a peer's names to ours."""

    values: dict[str, Any]
    """Our settings. Scalars may still be text."""
    flags: dict[str, Any]
    """The peer's flags."""
    preset: dict[str, Any]
    """The peer's defaults, for the settings that are not in `values`."""
    overriding_values: Collection[str] = ()
    overriding_flags: Collection[str] = ()
    """The names among `values` and `flags` that were given on top of the config file."""
    files_tasks: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The tasks as the config file has them."""
    is_of_a_run: bool = False
    """Whether the file is a run's own, which holds every setting and none of the flags that they came from."""
    origins: dict[str, str] = field(default_factory=dict)
    """The flag behind each setting that is the peer's. One without effect is listed by this name, and not refused."""
    notes: list[str] = field(default_factory=list)
    """What is left out, beside the flags that nothing has used."""
    problems: list[str] = field(default_factory=list)
    _used: set[str] = field(default_factory=set)

    @property
    def left_out(self) -> list[str]:
        return [flag for flag in self.flags if flag not in self._used] + self.notes

    def flag(self, name: str, kind: Any, default: Any = None) -> Any:
        """Returns a flag's value, and marks it as used. `default` is also for one that is given as null."""
        self._used.add(name)
        value = convert(name, self.flags.get(name), kind | None)
        return default if value is None else value

    def given(self, *flags: str) -> list[str]:
        """Returns those of the flags that have a value."""
        return [name for name in flags if self.flags.get(name) not in (None, "None", "null")]

    def setting(self, name: str, kind: Any, default: Any = None) -> Any:
        """Returns one of our settings as it stands: the user's value, else the preset's, else `default`."""
        value = convert(name, self.values.get(name, self.preset.get(name)), kind | None)
        return default if value is None else value

    def give(self, name: str, value: Any, *flags: str) -> None:
        """Sets what follows from these flags. If none of them is given, it is only the peer's default."""
        given = self.given(*flags)
        if not given:
            self.preset[name] = value
        elif self.wins_over(name, given, value):
            self.values[name] = value
            self.origins[name] = given[0]

    def give_renamed(self, renamed: Mapping[str, tuple[str, Any]]) -> None:
        """Takes the flags that are our settings under other names. `renamed` has each one's setting and type."""
        for flag in self.given(*renamed):
            name, kind = renamed[flag]
            self.give(name, self.flag(flag, kind), flag)

    def wins_over(self, name: str, flags: list[str], value: Any = None) -> bool:
        """Whether the flags come later than our setting `name`. In one place, the two must agree on `value`."""
        if self.values.get(name) is None:
            return True
        flags_are_on_top = any(flag in self.overriding_flags for flag in flags)
        if flags_are_on_top != (name in self.overriding_values):
            return flags_are_on_top
        if value is None or convert(name, self.values[name], type(value)) != value:
            self.problems.append(f"{flags[0]} and {name} set the same thing. Give one of them.")
        return False

    def refuse(self, flag: str, advice: str) -> None:
        """Notes a flag that would change what is learned, and that we lack. All of them are reported at once."""
        self.problems.append(f"{flag} {self.flags.get(flag)!s:.60} is not supported. {advice}")


@dataclass(frozen=True)
class Peer:
    """Another trainer, as `like` names it."""

    preset: Mapping[str, Any] = field(default_factory=dict)
    flags: Collection[str] = ()
    """The names that are the peer's. One that is also a setting of ours has the peer's meaning."""
    translate: Callable[[Translation], None] = lambda translation: None
    gives_way: Mapping[str, Collection[str]] = field(default_factory=dict)
    """Each of these settings of the preset is dropped if the user turns on one of the others."""

    def flag_of(self, word: str) -> str | None:
        """Returns the flag that `word` spells, perhaps with hyphens or after `no_`."""
        name = word.replace("-", "_")
        for spelling in (name, name.removeprefix("no_")):
            if spelling in self.flags:
                return spelling
        return None

    def resolve(self, translation: Translation) -> None:
        """Translates the flags, and leaves in the preset only what the user has not decided."""
        self.translate(translation)
        if translation.problems:
            raise InputError("\n".join(dict.fromkeys(translation.problems)))
        for name, others in self.gives_way.items():
            if any(translation.values.get(other) not in (None, False, "0", "false") for other in others):
                translation.preset.pop(name, None)
