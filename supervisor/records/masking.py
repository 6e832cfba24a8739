"""Keeps secrets out of what a run writes down and sends out.

There are two kinds: arguments that look like a token or a password, and the text of source files
that only their owner may read. Both may lie in `private/` and in `logs/`, with mode 600. Everywhere
else they are replaced by `***`.
"""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tenure.job.errors import JobError

MASK = "***"
_SHORTEST = 6  # A shorter secret is masked in the arguments, but would garble any other text.
_PASSWORD = re.compile(r"(^|_)(password|passwd|pwd|passphrase|secret|secret_key)$")
_TOKEN = re.compile(r"(token|apikey|credentials?|(^|_)(auth|authorization|pat|pass))$")
_KEY = re.compile(r"(^|_)(api|access|private|auth|license|wandb|comet|hf|openai|account)_key$")
_NAMED = re.compile(r"""([A-Za-z][\w.-]*)["']?\s*[=:]\s*["']?(?=([^\s"'&,;}]+))""")
_SHAPED = re.compile(
    r"(?<![A-Za-z0-9])(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_[A-Za-z0-9]{20,}|glpat-[\w-]{16,}"
    r"|github_pat_\w{20,}|xox[abprs]-[\w-]{10,}|A[KS]IA[0-9A-Z]{16}|AIza[\w-]{30,}|wandb_v1_\w{20,}"
    r"|eyJ[\w-]{8,}\.[\w-]+\.[\w-]+)"
)
_IN_URL = re.compile(r"://[^/\s:@]*:([^\s@]+)@|[?&](?:sig|[\w-]*signature)=([^&\s]+)", re.I)
_BEARER = re.compile(r"\b(?:Bearer|Basic) ([\w.~+/=-]{8,})")
_LITERAL = re.compile(r"""(?<=["'])(?=[^\s"']*\d)[^\s"']{8,}(?=["'])""")


def _is_secret(name: str, value: str) -> bool:
    """Training has tokens and keys of its own, as in `--eos_token "</s>"` and `--sort_key size`."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", name.lstrip("-+")).lower()
    if value.lower() in ("", MASK, "true", "false", "none", "null"):
        return False
    if _PASSWORD.search(name) or _KEY.search(name):
        return True
    is_opaque = bool(re.fullmatch(r"[\w.~+/=:-]+", value)) and not value.replace(".", "").isdigit()
    if re.search(r"(^|_)key$", name):
        return is_opaque and len(value) >= 16 and any(map(str.isdigit, value))
    is_of_text = re.search(r"(pad|eos|bos|unk|sep|cls|mask|placeholder|initializer)_token$", name)
    return bool(_TOKEN.search(name)) and is_opaque and len(value) >= _SHORTEST and not is_of_text


def _with_previous(args: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Gives each argument after the one in front of it, which is empty for the first."""
    return itertools.pairwise(("", *args))


def _secrets_in(before: str, argument: str) -> Iterator[str]:
    """`before` is the argument in front, which may be the name of its option."""
    name, equals, value = argument.partition("=")
    is_value = before.startswith("-") and "=" not in before and not argument.startswith("--")
    if is_value and _is_secret(before, argument):
        yield argument
    if equals and _is_secret(name, value):
        yield value
    yield from (value for name, value in _NAMED.findall(argument) if _is_secret(name, value))
    yield from _SHAPED.findall(argument) + _BEARER.findall(argument)
    yield from filter(None, (part for parts in _IN_URL.findall(argument) for part in parts))


def masked(args: Sequence[str]) -> list[str]:
    """The arguments as they may be shown. Runs whose secrets alone differ count as the same."""
    shown = []
    for before, argument in _with_previous(args):
        for secret in sorted(_secrets_in(before, argument), key=len, reverse=True):
            argument = MASK.join(argument.rsplit(secret, 1))
        shown.append(argument)
    return shown


def unmasked(args: Sequence[str], known: Iterable[Sequence[str]]) -> tuple[str, ...]:
    """Fills in each mask from the first of the known arguments that has that secret."""
    values: dict[tuple[str, str], str] = {}
    for real in known:
        for place, value in zip(_places(masked(real)), real, strict=True):
            if MASK in place[1] and MASK not in value:
                values.setdefault(place, value)
    return tuple(values.get(place, place[1]) for place in _places(args))


def check_unmasked(args: Sequence[str], cure: str) -> None:
    """For arguments that came from a record, and may lack what is only on another machine."""
    for before, argument in _places(args):
        if argument.endswith(MASK) or f":{MASK}@" in argument:
            raise JobError(f"the secret in `{f'{before} {argument}'.strip()}` is not here; {cure}")


def _places(args: Sequence[str]) -> Iterator[tuple[str, str]]:
    for before, argument in _with_previous(args):
        yield before if argument == MASK else "", argument


def is_private(path: str) -> bool:
    """Whether only its owner may read the file. Raises `OSError`."""
    return not os.stat(path).st_mode & 0o044


class Masker:
    """The secrets that a run has met so far."""

    def __init__(self) -> None:
        self._secrets: set[str] = set()
        self._files: set[str] = set()
        self._patterns: list[re.Pattern[str]] = []

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def add_arguments(self, args: Sequence[str]) -> None:
        self._add({secret for pair in _with_previous(args) for secret in _secrets_in(*pair)})

    def add_source(self, path: str, text: bytes) -> None:
        """Its lines show in tracebacks, and its strings may in an error's message."""
        if path not in self._files:
            self._files.add(path)
            self._patterns.append(
                re.compile(rf'(?<=File "{re.escape(path)}", line )(.*)(\n {{4}}.*)+')
            )
        self._add(set(_LITERAL.findall(text.decode(errors="replace"))))

    def mask(self, value: Any) -> Any:
        """Text, or any JSON value with text in it."""
        if not self._patterns:
            return value
        if isinstance(value, dict):
            return {key: self.mask(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self.mask, value))
        for pattern in self._patterns if isinstance(value, str) else ():
            value = pattern.sub(rf"\1\n    {MASK}" if pattern.groups else MASK, value)
        return value

    def _add(self, secrets: set[str]) -> None:
        if new := {each for each in secrets if len(each) >= _SHORTEST} - self._secrets:
            self._secrets |= new
            longest_first = sorted(new, key=len, reverse=True)
            self._patterns.append(re.compile("|".join(map(re.escape, longest_first))))
