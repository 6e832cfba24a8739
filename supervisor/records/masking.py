"""This module keeps secrets out of what a run writes down and sends out.

There are two kinds of secret: arguments that look like a token or a password, and the text of
source files that only their owner may read. Both may lie in the run folder's `private/` and
`logs/`, with mode 600. Everywhere else they are replaced by `***`.

An argument is taken for a secret either by the name of its option, or by its own shape.
"""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tenure.job.errors import JobError

MASK = "***"
_SHORTEST = 6  # A shorter secret is masked in the arguments, but would garble any other text.

# These three match the name of an option, in snake case.
_PASSWORD = re.compile(r"(^|_)(password|passwd|pwd|passphrase|secret|secret_key)$")
_TOKEN = re.compile(r"(token|apikey|credentials?|(^|_)(auth|authorization|pat|pass))$")
_KEY = re.compile(r"(^|_)(api|access|private|auth|license|wandb|comet|hf|openai|account)_key$")

# This finds `name=value` or `name: value` inside an argument, as in JSON or a URL's query.
_NAMED = re.compile(r"""([A-Za-z][\w.-]*)["']?\s*[=:]\s*["']?(?=([^\s"'&,;}]+))""")
# These are the tokens of well-known services, and JSON Web Tokens, known by how they begin.
_SHAPED = re.compile(
    r"(?<![A-Za-z0-9])(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_[A-Za-z0-9]{20,}|glpat-[\w-]{16,}"
    r"|github_pat_\w{20,}|xox[abprs]-[\w-]{10,}|A[KS]IA[0-9A-Z]{16}|AIza[\w-]{30,}|wandb_v1_\w{20,}"
    r"|eyJ[\w-]{8,}\.[\w-]+\.[\w-]+)"
)
# This finds the password in `scheme://user:password@host`, and the signature of a signed URL.
_IN_URL = re.compile(r"://[^/\s:@]*:([^\s@]+)@|[?&](?:sig|[\w-]*signature)=([^&\s]+)", re.I)
_BEARER = re.compile(r"\b(?:Bearer|Basic) ([\w.~+/=-]{8,})")
# In a private source file, any quoted word of 8 or more characters with a digit may be a secret.
_LITERAL = re.compile(r"""(?<=["'])(?=[^\s"']*\d)[^\s"']{8,}(?=["'])""")


def _is_secret(name: str, value: str) -> bool:
    """Whether the option of this name is likely to have a secret as its value.

    Training has tokens and keys of its own, as in `--eos_token "</s>"` and `--sort_key size`. So
    under such a name the value must look like a credential too.
    """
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
    """Yields (previous argument, argument). The first argument's previous one is empty."""
    return itertools.pairwise(("", *args))


def _secrets_in(before: str, argument: str) -> Iterator[str]:
    """Yields the secrets in one argument. `before` is the previous one, which may
    name its option.
    """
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
    """Returns the arguments as they may be shown, with each secret replaced by the mask.

    Runs are compared by these, so a run whose token has been renewed still counts as the same.
    """
    shown = []
    for before, argument in _with_previous(args):
        for secret in sorted(_secrets_in(before, argument), key=len, reverse=True):
            argument = MASK.join(argument.rsplit(secret, 1))
        shown.append(argument)
    return shown


def unmasked(args: Sequence[str], known: Iterable[Sequence[str]]) -> tuple[str, ...]:
    """Puts the secrets back into masked arguments, from the first of the `known` lists that fits.

    A mask for which none has a secret stays as it is.
    """
    values: dict[tuple[str, str], str] = {}
    for real in known:
        for place, value in zip(_places(masked(real)), real, strict=True):
            if MASK in place[1] and MASK not in value:
                values.setdefault(place, value)
    return tuple(values.get(place, place[1]) for place in _places(args))


def check_unmasked(args: Sequence[str], cure: str) -> None:
    """Raises `JobError`, ending in `cure`, if an argument still has a mask in place of its secret.

    That happens to recorded arguments whose secret was stored only on another machine.
    """
    for before, argument in _places(args):
        if argument.endswith(MASK) or f":{MASK}@" in argument:
            raise JobError(f"the secret in `{f'{before} {argument}'.strip()}` is not here; {cure}")


def _places(args: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yields a key for each masked argument, by which it is matched in another list.

    `--token=***` identifies itself. A bare mask does not, so its key has the option before it.
    """
    for before, argument in _with_previous(args):
        option = before if argument == MASK else ""
        yield option, argument


def is_private(path: str) -> bool:
    """Whether only its owner may read the file. Raises `OSError`."""
    return not os.stat(path).st_mode & 0o044


class Masker:
    """A `Masker` collects the secrets that a run has met, and hides them in any text.

    It is false for as long as it knows of none.
    """

    def __init__(self) -> None:
        self._secrets: set[str] = set()
        self._files: set[str] = set()
        self._patterns: list[re.Pattern[str]] = []

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def add_arguments(self, args: Sequence[str]) -> None:
        """Learns the secrets in a command line."""
        self._add({secret for pair in _with_previous(args) for secret in _secrets_in(*pair)})

    def add_source(self, path: str, text: bytes) -> None:
        """Learns a private source file, whose lines show in tracebacks and its
        strings in errors.
        """
        if path not in self._files:
            self._files.add(path)
            # This matches the indented source lines under a traceback's entry for the file.
            self._patterns.append(
                re.compile(rf'(?<=File "{re.escape(path)}", line )(.*)(\n {{4}}.*)+')
            )
        self._add(set(_LITERAL.findall(text.decode(errors="replace"))))

    def mask(self, value: Any) -> Any:
        """Returns a text, or any JSON value with text in it, with the secrets hidden."""
        if not self._patterns:
            return value
        if isinstance(value, dict):
            return {key: self.mask(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self.mask, value))
        if isinstance(value, str):
            for pattern in self._patterns:
                # Only a traceback's pattern has groups. Its first is the place, which may stay.
                value = pattern.sub(rf"\1\n    {MASK}" if pattern.groups else MASK, value)
        return value

    def _add(self, secrets: set[str]) -> None:
        if new := {each for each in secrets if len(each) >= _SHORTEST} - self._secrets:
            self._secrets |= new
            longest_first = sorted(new, key=len, reverse=True)
            self._patterns.append(re.compile("|".join(map(re.escape, longest_first))))
