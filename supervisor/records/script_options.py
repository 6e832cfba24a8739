"""This module reads from a script's source which options it takes, without running it.

Argparse and click declare each option in a call, which shows its spellings and how many values it
has. Other libraries make options from dataclasses, signatures or files, and of those only the style
is known. Job files are read in the same way.
"""

import ast
import contextlib
import enum
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs


class Style(enum.Enum):
    """How a script takes the options that its source does not declare one by one."""

    UNKNOWN = enum.auto()
    OVERRIDES = enum.auto()
    """As `learning_rate=0.1`."""
    VALUES = enum.auto()
    """As `--learning_rate 0.1` and `--amp false`."""
    FLAG_PAIRS = enum.auto()
    """As `--learning-rate 0.1`, and `--amp` or `--no-amp`."""


# A script's style is that of the first of these names that its source uses.
_STYLES = {
    "hydra.main": Style.OVERRIDES,
    "from_cli": Style.OVERRIDES,
    "HfArgumentParser": Style.VALUES,
    "TrlParser": Style.VALUES,
    "LightningCLI": Style.VALUES,
    "jsonargparse": Style.VALUES,
    "draccus": Style.VALUES,
    "simple_parsing": Style.VALUES,
    "Fire": Style.VALUES,
    "tyro": Style.FLAG_PAIRS,
    "typer": Style.FLAG_PAIRS,
}
_READING = re.compile(r"arg[sv]|pars|cli|absl|flags|hydra|docopt|sacred|^gin$|^tap$", re.I)
_FLAG_ACTIONS = {"store_true": True, "store_false": False, "store_const": True, "count": True}


def name_of(spelling: str) -> str:
    """Returns the name that `--learning-rate`, `--learning_rate` and `+learning_rate` share."""
    return spelling.lstrip("-+~").replace("-", "_")


@attrs.frozen
class Option:
    """One argument that a script declares."""

    spellings: tuple[str, ...]
    """Such as `-l` and `--learning-rate`. One that goes by its position has none."""
    variable: str = ""
    """The name under which the script finds its value, if that is not one of the spellings."""
    stores: bool | None = None
    """What a flag stores in that variable. It is None for an option with values."""
    has_several: bool = False
    count: int | None = None
    """How many values it has, if those are several and their number is fixed."""
    is_repeatable: bool = False
    goes_first: bool = False
    """Whether it must stand before the positional arguments, as before a subcommand."""

    @property
    def spelling(self) -> str:
        return max(self.spellings, key=len)

    @property
    def names(self) -> set[str]:
        return {name_of(each) for each in (*self.spellings, self.variable) if each}


@attrs.frozen
class ScriptOptions:
    """What a script's source shows of its command line."""

    options: tuple[Option, ...] = ()
    style: Style = Style.UNKNOWN
    is_complete: bool = False
    """Whether the script takes no other options than these."""
    mentioned: frozenset[str] = frozenset()
    """All its strings that look like an option, as in `"--fast" in sys.argv`."""
    reads_arguments: bool = True
    """Whether its source has any sign of reading a command line."""
    reads_one_file: bool = False
    """Whether it takes a file in place of all options, as Hugging Face's examples do."""

    def option_with_value(self, name: str) -> Option | None:
        fitting = [each for each in self.options if each.stores is None and name in each.names]
        return max(fitting, key=lambda each: bool(each.spellings), default=None)

    def flags_for(self, name: str) -> dict[Option, bool]:
        """Returns the flags that concern a setting, and whether each turns it on or off."""
        opposite = name.removeprefix("no_") if name.startswith("no_") else f"no_{name}"
        flags = {}
        for each in self.options:
            if each.stores is None:
                continue
            if name == each.variable:
                flags[each] = each.stores
            elif name in each.names or opposite in each.names:
                flags[each] = name in each.names
        return flags

    def in_full(self, word: str) -> str:
        """Returns the option that a word abbreviates, as argparse allows, or else the word."""
        longer = {each for o in self.options for each in o.spellings if each.startswith(word)}
        is_short = self.is_complete and word.startswith("--") and word != "--" and len(longer) == 1
        return longer.pop() if is_short else word

    def may_ignore(self, name: str) -> bool:
        """Whether nothing shows that the script takes this option, or would complain of it."""
        known = set(map(name_of, self.mentioned)).union(*(each.names for each in self.options))
        return self.style is Style.UNKNOWN and not (name in known or self.flags_for(name))

    def spelling_of(self, typed: str, others: Sequence[str]) -> str:
        """Returns the likely spelling of an undeclared option, beside these other spellings."""
        name = name_of(typed)
        if typed.startswith("-"):
            return typed
        if shown := sorted(each for each in self.mentioned if name_of(each) == name):
            return shown[0]
        if self.style is Style.VALUES:
            return f"--{name}"
        has_hyphens = any("-" in each.lstrip("-") for each in others)
        if self.style is Style.FLAG_PAIRS or has_hyphens:
            return f"--{name.replace('_', '-')}"
        return f"--{typed}"


def read_options(texts: Iterable[bytes | str]) -> ScriptOptions:
    """Reads the source of a script and of its own modules. Text that is not Python is left out."""
    nodes: list[ast.AST] = []
    for text in texts:
        with contextlib.suppress(SyntaxError, ValueError):
            nodes += ast.walk(ast.parse(text))
    used = {name for node in nodes for name in _names_in(node)}
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    declaring = [call for call in calls if _declares(call)]
    with_commands = {_owner(call) for call in calls if _called(call) == "add_subparsers"}
    declared = [
        _options_of(call, goes_first="REMAINDER" in used or _owner(call) in with_commands)
        for call in declaring
    ]
    style = next((style for name, style in _STYLES.items() if name in used), Style.UNKNOWN)
    is_complete = (
        bool(declared)
        and all(declared)
        and style is Style.UNKNOWN
        and not _may_get_options_elsewhere(nodes, calls, {_owner(call) for call in declaring})
    )
    strings = (node.value for node in nodes if isinstance(node, ast.Constant))
    return ScriptOptions(
        options=tuple(dict.fromkeys(option for options in declared for option in options)),
        style=style,
        is_complete=is_complete,
        mentioned=frozenset(text for text in strings if isinstance(text, str) and text[:2] == "--"),
        reads_arguments=style is not Style.UNKNOWN or any(map(_READING.search, used)),
        reads_one_file=bool(used & {"parse_json_file", "parse_yaml_file"}),
    )


def _names_in(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.Attribute(ast.Name(owner), name):
            yield from (name, f"{owner}.{name}")
        case ast.Name(name) | ast.Attribute(_, name):
            yield name
        case ast.Import(aliases):
            yield from (alias.name.partition(".")[0] for alias in aliases)
        case ast.ImportFrom(str(module), aliases):
            yield module.partition(".")[0]
            yield from (name for each in aliases for name in (each.name, f"{module}.{each.name}"))


def _called(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _owner(call: ast.Call) -> str:
    """Returns `parser` for `parser.add_argument(...)`."""
    return ast.unparse(call.func.value) if isinstance(call.func, ast.Attribute) else ""


def _declares(call: ast.Call) -> bool:
    return _called(call) == "add_argument" or (_owner(call), _called(call)) == ("click", "option")


def _may_get_options_elsewhere(
    nodes: list[ast.AST], calls: list[ast.Call], parsers: set[str]
) -> bool:
    """Whether a library has made the parser or is handed it, or other code reads `sys.argv`."""
    if parsers != {"click"} and not any(_called(call) == "ArgumentParser" for call in calls):
        return True
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    for call in calls:
        values = (*call.args, *(keyword.value for keyword in call.keywords))
        is_handed = any(isinstance(each, ast.Name) and each.id in parsers for each in values)
        if (is_handed and _called(call) not in own) or "parents" in _keywords(call):
            return True
    for node in nodes:
        match node:
            case ast.Attribute(_, "argv"):
                return True
            case ast.Attribute(_, "add_argument") if not any(node is each.func for each in calls):
                return True  # It is called under another name.
            case ast.Assign([ast.Tuple([_, ast.Name(rest)])], ast.Call() as call) if _called(
                call
            ) == "parse_known_args" and _is_read(rest, nodes):
                return True
    return False


def _is_read(variable: str, nodes: list[ast.AST]) -> bool:
    names = (node for node in nodes if isinstance(node, ast.Name) and node.id == variable)
    return any(isinstance(node.ctx, ast.Load) for node in names)


def _keywords(call: ast.Call) -> dict[str | None, Any]:
    """Returns a call's keywords. For a value such as `argparse.REMAINDER` it has the last name."""
    return {
        each.arg: each.value.value
        if isinstance(each.value, ast.Constant)
        else ast.unparse(each.value).rpartition(".")[2]
        for each in call.keywords
    }


def _options_of(call: ast.Call, *, goes_first: bool) -> list[Option]:
    """Returns what one call declares. The list is empty if the names are computed."""
    words = [each.value for each in call.args if isinstance(each, ast.Constant)]
    if not words or len(words) < len(call.args):
        return []
    keywords = _keywords(call)
    action, nargs = keywords.get("action"), keywords.get("nargs")
    spellings = tuple(word for word in map(str, words) if word.startswith("-"))
    plain = next((word for word in map(str, words) if not word.startswith("-")), "")
    option = Option(spellings, str(keywords.get("dest") or plain), goes_first=goes_first)
    if pair := next((each for each in spellings if "/" in each), None):  # Click's `--amp/--no-amp`.
        on, _, off = map(str.strip, pair.partition("/"))
    elif action == "BooleanOptionalAction" and spellings:
        on, off = option.spelling, f"--no-{option.spelling.removeprefix('--')}"
    elif spellings and (action in _FLAG_ACTIONS or keywords.get("is_flag") is True):
        stores = _FLAG_ACTIONS.get(str(action), True) and keywords.get("const") is not False
        return [attrs.evolve(option, stores=stores)]
    else:
        count = nargs if isinstance(nargs, int) and nargs > 1 else None
        is_repeatable = action in ("append", "extend") or keywords.get("multiple") is True
        has_several = bool(count) or nargs in ("+", "*", "REMAINDER")
        return [
            attrs.evolve(option, has_several=has_several, count=count, is_repeatable=is_repeatable)
        ]
    short = tuple(each for each in spellings if "/" not in each and each != on)
    return [
        attrs.evolve(option, spellings=(on, *short), stores=True),
        attrs.evolve(option, spellings=(off,), stores=False),
    ]
