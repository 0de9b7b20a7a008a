"""Finds where a secret begins in text that is not JSON: commands, code, tools' output or a call's markup."""

import re
from typing import NamedTuple

from proxy.runtime.secret_names import SCHEME, is_secret_in_body

MAX_LEAD_BYTES = 512
LEAD = re.compile(
    rb"""<(?:parameter=|parameter\ name="|arg_key>) (?P<tag>[\w.-]{1,128}+)
            (?:"?>|</arg_key>\s{0,8}+<arg_value>) \s{0,8}+
    | //[\w.%-]{0,128}+: (?=[^\s/@"']{1,256}+@)
    | (?<![\w.-]) (?:
        (?P<flag>--[\w.-]{1,128}+) \ (?!-)
        | (?P<name>[\w.-]{1,128}+) (?:["']\])? (?P<sign>[ \t]{0,32}+ (?::=|[=:]) (?![=:>]) [ \t]{0,32}+)
    )""",
    re.VERBOSE,
)
# Otherwise the quote closes a string, as in `input("Password: ")`.
_OPENING = re.compile(rb"""\\?(["'])(?![\s,:;+)\]}])""")
_SCHEME = re.compile(SCHEME.encode() + rb" ", re.IGNORECASE)
_HEADER = re.compile(r"\w+-|authorization|cookie", re.IGNORECASE)
_VARIABLE = re.compile(rb"\$(?:[({]|[A-Z_]{2})")
_CODE = re.compile(rb"""[{\[(<]|[A-Za-z_][\w.]*+[(\[]|[A-Za-z_.]++[,)]|[bfr]["']|None\b|True\b|False\b""")
_NO_WORD = re.compile(rb"(?=\S{6})[^\s\d.]*+\d|[^\s.]{24}")

STRING = {quote: re.compile(rb"(?:[^%c\\]++|\\.)*+" % quote, re.DOTALL) for quote in b"\"'"}
_BARE = re.compile(rb"""(?:[^\s"'`\\;&|,)]++|[;&|,)](?=[^\s"'&|)])|\\[^\s"'])*+""")
_COOKIES = re.compile(rb"""[^\r\n"']*+""")
_IN_URL = re.compile(rb"[^@]*+")
_IN_TAG = re.compile(rb"(?:[^<\n]++|<(?=[^/])|\n(?=[^<]|<[^/]))*+")


class Secret(NamedTuple):
    """Where a secret begins, and what it is made of."""

    start: int
    run: re.Pattern[bytes]


def secret_after(lead: re.Match[bytes], text: bytearray, end: int) -> Secret | None:
    at, end = lead.end(), min(end, lead.end() + MAX_LEAD_BYTES)
    name = (lead["tag"] or lead["flag"] or lead["name"] or b"").decode()
    if not name:
        return Secret(at, _IN_URL)
    if not is_secret_in_body(name.removeprefix("self.")):
        return None
    if lead["tag"]:
        return Secret(at, _IN_TAG)
    if quote := _OPENING.match(text, at, end):
        return Secret(quote.end(), STRING[quote[1][0]])
    scheme = _SCHEME.match(text, at, end)
    at, is_tight = scheme.end() if scheme else at, lead["sign"] in (None, b"=")
    is_shell = is_tight and (name.isupper() or name.startswith("--"))
    if _VARIABLE.match(text, at, end) or (not is_shell and _CODE.match(text, at, end)):
        return None
    if not is_tight and name.lower() == "cookie":
        return Secret(at, _COOKIES)
    # After `token = ` or `password: `, a mere word is more likely code or prose.
    return Secret(at, _BARE) if is_tight or _HEADER.match(name) or _NO_WORD.match(text, at, end) else None
