"""This module reads a script's argument list as named values, and sets one value in such a list.

It knows `--name value`, `--name=value`, `-n value`, on/off flags, options with several values,
Hydra's `name=value`, `+name=value` and `~name`, and arguments that go by their position. Names are
compared in snake case, so `--learning-rate` and `learning_rate=` both have `learning_rate`.

A list alone does not say whether `data.txt` in `--lr 0.1 data.txt` is a second value of `--lr`. To
show it so does no harm. To set a value, the script's source is consulted, and nothing is guessed.

Nothing here masks secrets: pass a list through `masking.masked` before its values are shown.
"""

import difflib
import enum
import re
import shlex
from collections.abc import Iterable, Sequence

import attrs

from tenure.job import wording
from tenure.job.errors import JobError
from tenure.supervisor.records.script_options import Option, ScriptOptions, Style, name_of

UNSET = "default"
"""What is shown as the value of an argument that a list does not have."""

_NAME = r"[A-Za-z_][\w./@-]*"
_OPTION = re.compile(rf"--?(?!(inf|nan)$){_NAME}\+?(=|$)|--\d[\w.-]*(=|$)")
_OVERRIDE = re.compile(rf"(\+\+?|~)?{_NAME}=|~[A-Za-z_][\w.]*$")
_SETTING = re.compile(r"(--?|\+\+?)?\w[\w./@-]*")
_HYDRA_FLAGS = ("--multirun", "-m", "--run", "--resolve")
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_WHOLE_LIST = "give the whole list of arguments after --"


class Form(enum.Enum):
    """How an argument is written."""

    SPACED = enum.auto()
    """`--name value ...`, or a flag with no value."""
    JOINED = enum.auto()
    """`--name=value`."""
    OVERRIDE = enum.auto()
    """Hydra's `name=value`."""
    POSITIONAL = enum.auto()


@attrs.frozen
class Argument:
    """One named value of a list."""

    name: str
    """Its name in snake case. The first that goes by its position is `#1`."""
    spelling: str
    """Its name as the list has it, such as `--learning-rate` or `+optimizer.lr`."""
    values: tuple[str, ...]
    form: Form
    start: int
    """The index of its first word in the list."""

    @property
    def text(self) -> str:
        """Its value as one text. That of a flag is `true`."""
        if self.spelling.startswith("~"):
            return "removed"
        return " ".join(self.values) if self.values else "true"


def parse(args: Sequence[str]) -> list[Argument]:
    """Splits a list into its arguments. After a `--`, every word goes by its position."""
    found: list[Argument] = []
    positions, has_options = 0, True
    for at, word in enumerate(args):
        spelling, equals, value = word.partition("=")
        values = (value,) if equals else ()
        if has_options and word == "--":
            has_options = False
        elif has_options and _OPTION.match(word):
            form = Form.JOINED if equals else Form.SPACED
            found.append(Argument(name_of(spelling), spelling, values, form, at))
        elif has_options and found and _is_value_of(found[-1], word):
            found[-1] = attrs.evolve(found[-1], values=(*found[-1].values, word))
        elif has_options and _OVERRIDE.match(word):
            found.append(Argument(name_of(spelling), spelling, values, Form.OVERRIDE, at))
        else:
            positions += 1
            found.append(Argument(f"#{positions}", "", (word,), Form.POSITIONAL, at))
    return found


def _is_value_of(argument: Argument, word: str) -> bool:
    """A `name=value` can only be an option's first value, as in `--filter split=train`."""
    if argument.form is not Form.SPACED:
        return False
    return not _OVERRIDE.match(word) or not (argument.values or argument.spelling in _HYDRA_FLAGS)


def named_values(args: Sequence[str]) -> dict[str, str]:
    """Returns each argument's value by its name. Those of a repeated option are joined."""
    values: dict[str, str] = {}
    for argument in parse(args):
        earlier = values.get(argument.name)
        values[argument.name] = argument.text if earlier is None else f"{earlier} {argument.text}"
    return values


def differences(lists: Iterable[Sequence[str]]) -> dict[str, list[str | None]]:
    """Returns the names on which the lists do not all agree, each with its value in every list.

    The value is None for a list that does not have the name.
    """
    each = [named_values(args) for args in lists]
    table = {name: [values.get(name) for values in each] for values in each for name in values}
    return {name: row for name, row in table.items() if len(set(row)) > 1}


def describe_changes(old: Sequence[str], new: Sequence[str]) -> list[str]:
    """Returns a phrase such as `lr: 0.1 → 0.01` for each value that differs."""

    phrases = []
    for name, values in differences([old, new]).items():
        was, now = (UNSET if value is None else value or "''" for value in values)
        phrases.append(f"{name.replace('#', 'argument ')}: {was} → {now}")
    return phrases


def parse_setting(setting: str) -> tuple[str, str]:
    """Splits the `NAME=VALUE` of `--set`, or raises `JobError`."""
    name, equals, value = setting.partition("=")
    if not equals or not _SETTING.fullmatch(name):
        raise JobError(
            "--set takes NAME=VALUE, as in `--set learning_rate=1e-4` or `--set amp=true`; "
            f"not {name!r}"
        )
    return name, value


def with_settings(
    args: Sequence[str], settings: Iterable[str], script: ScriptOptions
) -> tuple[str, ...]:
    """Returns the list with each `NAME=VALUE` set, and all else as it was.

    `script` comes from `read_options`. Raises `JobError` if the script takes no such argument, or
    if it is not clear which words to change.
    """
    words = list(args)
    for setting in settings:
        words = _with_value(words, *parse_setting(setting), script)
    return tuple(words)


def _with_value(words: list[str], typed: str, value: str, script: ScriptOptions) -> list[str]:
    name = name_of(typed)
    option = script.option_with_value(name)
    if option is None and (flags := script.flags_for(name)):
        return _with_flag(words, flags, _truth(name, value), script)
    names = {name, *(option.names if option else ())}
    arguments = parse(words)
    given = [each for each in arguments if name_of(script.in_full(each.spelling)) in names]
    if not given:
        given = [each for each in _overrides_in_values(arguments) if each.name == name]
    if not given:
        return _with_added(words, typed, value, option, script)
    if script.is_complete and not option and given[0].form is not Form.OVERRIDE:
        raise JobError(_no_such_argument(name, script))  # `parse_known_args` has let it pass.
    if option and option.is_repeatable and len(given) > 1:
        raise JobError(f"{given[0].spelling} is given several times, so {_WHOLE_LIST}")
    for argument in reversed(given):
        words = _with_changed(words, argument, value, option, script)
    return words


def _overrides_in_values(arguments: list[Argument]) -> list[Argument]:
    """Finds the first `name=value` of a list such as `--cfg-options lr=0.1 epochs=3`."""
    return [
        attrs.evolve(inner, start=each.start + 1)
        for each in arguments
        if each.form is Form.SPACED
        for inner in parse(each.values[:1])
        if inner.form is Form.OVERRIDE
    ]


def _with_changed(
    words: list[str], argument: Argument, value: str, option: Option | None, script: ScriptOptions
) -> list[str]:
    """Gives an argument of the list another value, in the form that it has."""
    spelling, old, start = argument.spelling, argument.values, argument.start
    if argument.form is Form.OVERRIDE:
        return [*words[:start], f"{spelling.lstrip('~')}={value}", *words[start + 1 :]]
    is_flag = option is None and not old and script.style is not Style.VALUES
    if is_flag and value.lower() in _TRUTHS:
        return _with_flag(words, _usual_flags(spelling, script), _TRUTHS[value.lower()], script)
    if option:
        has_several = option.has_several
    else:
        has_several = len(old) > 1 and (all(map(_is_number, old)) or len(value.split()) > 1)
        if len(old) > 1 and not has_several and not _is_number(old[0]):
            raise JobError(f"it is not clear how many values {spelling} has, so {_WHOLE_LIST}")
    new = _split(value) if has_several else [value]
    if argument.form is Form.JOINED:
        written = [f"{spelling}={new[0]}"] if len(new) == 1 else [spelling, *new]
        return [*words[:start], *written, *words[start + 1 :]]
    count = min(len(old), (option and option.count) or len(old)) if has_several else len(old[:1])
    return [*words[:start], *_written(spelling, new), *words[start + 1 + count :]]


def _with_added(
    words: list[str], typed: str, value: str, option: Option | None, script: ScriptOptions
) -> list[str]:
    """Adds an argument that was left at its default, in the form that the script understands."""
    name, arguments = name_of(typed), parse(words)
    if option:
        if not option.spellings:
            raise JobError(f"{name} goes by its position and has no option, so {_WHOLE_LIST}")
        new = _written(option.spelling, _split(value) if option.has_several else [value])
        return _inserted(words, new, is_first=option.goes_first and not option.has_several)
    overrides = [each for each in arguments if each.form is Form.OVERRIDE]
    if not typed.startswith("-") and (overrides or script.style is Style.OVERRIDES):
        at = overrides[-1].start + 1 if overrides else len(words)  # Hydra wants them together.
        return [*words[:at], f"{typed}={value}", *words[at:]]
    if script.is_complete:
        raise JobError(_no_such_argument(name, script))
    if not (script.reads_arguments or words):
        raise JobError(f"{wording.program()} reads no arguments, so change {name} in its source")
    if script.reads_one_file and len(words) == 1 and words[0].endswith((".json", ".yaml", ".yml")):
        raise JobError(f"all settings come from {words[0]}, so edit {name} there")
    spelling = script.spelling_of(typed, [each.spelling for each in arguments])
    if value.lower() in _TRUTHS and script.style is not Style.VALUES:
        return _with_flag(words, _usual_flags(spelling, script), _TRUTHS[value.lower()], script)
    return _inserted(words, _written(spelling, [value]), is_first=False)


def _no_such_argument(name: str, script: ScriptOptions) -> str:
    known = sorted({name_of(each.spelling) for each in script.options if each.spellings})
    refusal = f"{wording.program()} takes no argument {name}"
    if close := difflib.get_close_matches(name, known, n=1):
        return f"{refusal}; did you mean {close[0]}?"
    return f"{refusal}, only {', '.join(known) or 'positional ones'}"


def _usual_flags(spelling: str, script: ScriptOptions) -> dict[Option, bool]:
    """Returns the flags that presumably turn a setting on and off, where no source shows them."""
    flags = {Option((spelling,), stores=True): True}
    if script.style is Style.FLAG_PAIRS:
        group, dot, last = spelling.lstrip("-").rpartition(".")
        flags[Option((f"--{group}{dot}no-{last}",), stores=True)] = False
    return flags


def _with_flag(
    words: list[str], flags: dict[Option, bool], wanted: bool, script: ScriptOptions
) -> list[str]:
    """Turns a setting on or off. `flags` says to which of the two each of its flags sets it."""

    def effect(word: str) -> bool | None:
        spelling = script.in_full(word)
        return next((to for flag, to in flags.items() if spelling in flag.spellings), None)

    words = [word for word in words if effect(word) in (None, wanted)]
    fitting = next((flag for flag, to in flags.items() if to == wanted), None)
    if fitting is None or wanted in map(effect, words):
        return words
    return _inserted(words, [fitting.spelling], is_first=fitting.goes_first)


def _inserted(words: list[str], new: list[str], *, is_first: bool) -> list[str]:
    at = 0 if is_first else words.index("--") if "--" in words else len(words)
    return [*words[:at], *new, *words[at:]]


def _written(spelling: str, values: list[str]) -> list[str]:
    """Argparse takes a separate `-1e-4` for an option, so such a value is joined to its name."""
    if len(values) == 1 and values[0].startswith("-"):
        return [f"{spelling}={values[0]}"]
    return [spelling, *values]


def _truth(name: str, value: str) -> bool:
    truths = _TRUTHS | {"1": True, "0": False}
    if value.lower() not in truths:
        raise JobError(f"{name} is on or off, so set it to true or false")
    return truths[value.lower()]


def _split(value: str) -> list[str]:
    try:
        return shlex.split(value)
    except ValueError:  # A quote is not closed, so it is part of a value.
        return value.split()


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
