"""Hides what looks like a password, a token or a key in text that is logged or stored."""

import re
from collections.abc import Iterable

_SECRET = re.compile(
    r"secret|passw(or)?d|passphrase|credential|(api|access|private)key|(token|pwd)$"
)
_MAY_BE_SECRET = re.compile(r"(keys?|pass|auth|authorization|cookie|sig|signature|pat|dsn)$")
"""Such as `--sort_key=length`, whose value is a plain word."""
_NUMBER = re.compile(r"[-+]?\d{1,6}(\.\d*)?(e[-+]?\d+)?|true|false|none|null", re.IGNORECASE)
_VARIABLE = re.compile(r"[A-Za-z_][\w.-]*[_A-Z][\w.-]*|password|token|secret")
_WORD = re.compile(r"[A-Za-z_./]{1,15}")

# In each of these, the group `value` is hidden.
_ANYWHERE = [
    re.compile(r"://[^\s/:@'\"]*:(?P<value>[^\s'\"]+)@"),
    re.compile(r"(?<!ssh)://(?P<value>[^\s/:@'\"]+)@"),
    re.compile(r"\b(?:Bearer|Basic) (?P<value>[\w.~+/=-]{12,})"),
    re.compile(
        r"\b(?:hf_|sk-|gh[opsu]_|github_pat_|glpat-|xox[abp]-)(?P<value>(?=[\w-]*[A-Z\d])[\w-]{20,})"
    ),
    re.compile(r"\b(?:AKIA|ASIA)(?P<value>[A-Z\d]{16})\b"),
]
_NAMED_IN_TEXT = [
    re.compile(r"[?&](?P<name>[\w.-]+)=(?P<value>[^\s&#'\"]+)"),
    re.compile(r"(?P<name>[\w.-]+)['\"]?\]?\s*[=:]\s*(?P<quote>['\"])(?P<value>[^\n]+?)(?P=quote)"),
]
# A lookahead, so that a name is found inside another's value: `--env=HF_TOKEN=...`.
_NAMED_IN_ARGUMENT = re.compile(
    r"(?<![\w.-])(?=(?P<name>[\w.-]+)(?:=|:(?!//)\s*)(?P<value>.+))", re.DOTALL
)


def hide_credentials(text: str) -> str:
    """Return prose or source with stars in their place, and the same length."""
    return _masked(text, _spans(text, _NAMED_IN_TEXT), "*")


def hide_in_arguments(arguments: Iterable[str]) -> list[str]:
    """Return a command's arguments with `...` in their place."""
    shown, previous = [], ""
    for argument in arguments:
        is_name = previous.startswith("-") or _VARIABLE.fullmatch(previous)
        is_value = is_name and "=" not in previous and not argument.startswith("--")
        spans = _spans(argument, [*_NAMED_IN_TEXT, _NAMED_IN_ARGUMENT])
        if is_value and _is_secret(previous, argument):
            spans = [(0, len(argument))]
        shown.append(re.sub("\0+", "...", _masked(argument, spans, "\0")))
        previous = argument
    return shown


def _masked(text: str, spans: list[tuple[int, int]], mark: str) -> str:
    for start, end in spans:
        text = f"{text[:start]}{mark * (end - start)}{text[end:]}"
    return text


def _spans(text: str, named: list[re.Pattern[str]]) -> list[tuple[int, int]]:
    found = [each for pattern in _ANYWHERE for each in pattern.finditer(text)]
    pairs = (each for pattern in named for each in pattern.finditer(text))
    found += [each for each in pairs if _is_secret(each["name"], each["value"])]
    return [each.span("value") for each in found]


def _is_secret(name: str, value: str) -> bool:
    letters = re.sub("[^a-z]", "", name.lower())
    if _SECRET.search(letters):
        return "pass" in letters or not _NUMBER.fullmatch(value)
    is_plain = _NUMBER.fullmatch(value) or _WORD.fullmatch(value)
    return bool(_MAY_BE_SECRET.search(letters)) and not is_plain
