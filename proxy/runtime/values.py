"""Reads and writes values as people do: durations, sizes, counts, times and commands."""

import re
import shlex
from collections.abc import Sequence
from datetime import UTC, datetime

from proxy.runtime.secret_names import SCHEME, is_secret

PREFIX = "TAILRACE_"
_SECONDS = {"ms": 0.001, "": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    # A bare `64m` is binary, as in nginx and systemd.
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_QUANTITY = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*([a-z]*)\s*")
_BEFORE_COMMENT = re.compile(r"""(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^#]|(?<=\S)#)*""", re.DOTALL)
_QUOTED = re.compile(r"""'([^']*)'|"([^"]*)\"""")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_SHELL_OPERATORS = {"&&", "||", "|", ";", "&", ">", ">>", "<", "2>&1"}

_WHOLE_HEADER = r"(?:authorization|authentication|cookies?)"
_SECRET_FOLLOWS = re.compile(rf"--(?:proxy-)?user(?:=.*)?|[\w-]*{_WHOLE_HEADER}:", re.IGNORECASE | re.DOTALL)
_STRING = r"""(?:\\".*?(?<!\\)\\"|"(?:\\.|[^"\\])*"|'[^']*')"""
_VALUE = rf"""(?:\[[^\]]*\]|{_STRING}|(?:\\.|[^\s"'])+)"""
_IS = r"""\\*["']?\s*[=:]\s*"""
# Each is applied in turn. Its first group stays, and the rest of the match is hidden.
_SECRETS_INSIDE = [
    re.compile(pattern, re.IGNORECASE | re.DOTALL)
    for pattern in (
        # A URL's user and password, and then its whole query: every signer has its own names.
        r"(://)(?:[^/\s]*|[^/\s:]*:[^\s@]*)(?=@)",
        r"""(://[^\s"'?#]*[?#]|\?(?=[\w.%-]+=))[^\s"']+""",
        # These headers hold any scheme and any number of words, so only a closing quote ends them.
        rf"""((["'])[\w-]*{_WHOLE_HEADER}\s*:\s*)(?:\\.|(?!\2).)+(?:\2\S+)?""",
        rf"""({_WHOLE_HEADER}{_IS})(?!\s|\*\*\*)(?:{_STRING}|.+)""",
        rf"""((?<!\S)(?:-u\s*|--(?:proxy-)?user[\s=]+))(?=["']?[^\s:]*:){_VALUE}""",
        rf"(bearer\s++(?![=:])|basic\s+){_VALUE}",
    )
]
# A name with what leads up to its value, and then the value, whose group is hidden if the name is a secret's.
_NAMED_VALUES = [
    (re.compile(lead, re.IGNORECASE), re.compile(value, re.IGNORECASE | re.DOTALL))
    for lead, value in (
        (r"--([\w.-]++)[\s=]+", rf"({_VALUE}(?:\s+(?!--){_VALUE})*)"),
        (rf"(?<![\w.-])([\w.-]++){_IS}", rf"(?:{SCHEME}\s+)?({_VALUE})"),
    )
]
HIDDEN = "***"


class SettingsError(Exception):
    """Its text names each bad variable and shows a good value."""


def tidy(text: str, *, keep_comment: bool = False) -> str:
    """Drops what environment files leave in a value: systemd keeps a comment, Docker keeps quotes."""
    if not keep_comment and (kept := _BEFORE_COMMENT.match(text)):
        text = kept[0]
    text = text.strip()
    if quoted := _QUOTED.fullmatch(text):
        return (quoted[1] or quoted[2] or "").strip()
    return text


def parse_duration(text: str) -> float:
    """Seconds, from `30`, `500ms`, `2m` or `1m30s`."""
    text = text.lower()
    parts = _QUANTITY.findall(text)
    if _QUANTITY.sub("", text) or any(unit not in _SECONDS for _, unit in parts):
        raise ValueError("a duration is a number of seconds, or a number with ms, s, m or h")
    if len(parts) > 1 and not all(unit for _, unit in parts):
        raise ValueError("each part of a duration needs its unit")
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def parse_size(text: str) -> int:
    """Bytes, from `65536`, `64MiB`, `64M` or `64 MB`."""
    match = _QUANTITY.fullmatch(text.lower())
    if not match or match[2] not in _BYTES:
        raise ValueError("a size is a number of bytes, or a number with KiB, MiB or GiB")
    return int(float(match[1]) * _BYTES[match[2]])


def parse_list(text: str) -> tuple[str, ...]:
    return tuple(text.replace(",", " ").split())


def parse_command(text: str) -> tuple[str, ...]:
    try:
        words = shlex.split(text.replace("\\\n", " "))
    except ValueError:
        raise ValueError("a quote is not closed") from None
    if operators := _SHELL_OPERATORS.intersection(words):
        raise ValueError(f"no shell runs it, so {min(operators)} does nothing; wrap it in sh -c '...'")
    if words and _ASSIGNMENT.match(words[0]):
        words.insert(0, "env")
    return tuple(words)


def duration(seconds: float) -> str:
    whole = int(max(0, seconds))
    if whole < 60:
        return f"{max(0, seconds):.1f}s" if whole < 10 else f"{whole}s"
    if whole < 3600:
        return f"{whole // 60}m{whole % 60:02}s"
    if whole < 86400:
        return f"{whole // 3600}h{whole // 60 % 60:02}m"
    return f"{whole // 86400}d{whole // 3600 % 24:02}h"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def joined(*parts: object) -> str:
    """Those that are not empty."""
    return ", ".join(str(part) for part in parts if part)


def moment(at: float) -> str:
    """In UTC, as in the log."""
    return f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M:%S} UTC"


def hide_secrets(text: str) -> str:
    for secret in _SECRETS_INSIDE:
        text = secret.sub(rf"\1{HIDDEN}", text)
    for lead, value in _NAMED_VALUES:
        at = 0
        while named := lead.search(text, at):
            at = named.end()
            if is_secret(named[1]) and (found := value.match(text, at)):
                text = text[: found.start(1)] + HIDDEN + text[found.end() :]
    return text


def show_command(words: Sequence[str]) -> str:
    """The command as text, with its keys, tokens and passwords hidden."""
    shown = []
    hiding = False
    for word in words:
        # vLLM's --api-key takes several values, so hide up to the next flag.
        if hiding and not word.startswith("--"):
            shown.append(HIDDEN)
            continue
        for_curl = word in ("-u", "-U", "-b") and "curl" in words[0]
        # -hft is llama.cpp's token.
        is_flag = (word.startswith("--") and is_secret(word.partition("=")[0])) or word == "-hft"
        hiding = is_flag or for_curl or bool(_SECRET_FOLLOWS.fullmatch(word))
        word = hide_secrets(word)
        shown.append(shlex.quote(word) if re.search(r"""[\s"']|^$""", word) else word)
    return " ".join(shown)
