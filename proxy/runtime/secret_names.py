"""Tells from the name of a field, header, flag or variable whether its value is a secret."""

import re
from functools import lru_cache

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# These read a name's words, in lower case and joined by `_`. Most endings need not be a word of their own,
# as in `apikey` and PGPASSWORD.
_SECRET = re.compile(
    r"""(?: secret | passw(?:or)?d | passphrase )s? (?:_|$)
    | (?: keys? | token | (?:access|api|auth|bearer|refresh)_?tokens | credentials? | signature | bearer
        | authorization | authentication | cookies? | (?:^|_)(?:o?auth|creds|jwt|pass|pwd|sas|sig)
      ) (?:_(?:b|base|hash|header|json|pem|string|value))? $""",
    re.VERBOSE,
)
_HARMLESS = re.compile(
    r"""(?:^|_) (?:
        # A model's tokens, and a listing's.
        (?: audio | bos | cls | decoded | end | eo[dst] | first | image | last | mask | max | min | next | pad
          | page | per | sep | special | start | stop | unk | video ) _?token
        # What is looked up or sorted by, and plain words.
      | (?: cache | foreign | hot | idempotency | mon | partition | primary | public | sort | tur ) _?keys?
        # What only tells of a secret.
      | arn | file | id | length | name | path | policy | type
    ) $""",
    re.VERBOSE,
)


@lru_cache(maxsize=1024)
def is_secret(name: str) -> bool:
    """Any spelling will do: `hf_token`, `accessToken`, `X-API-Key`, `--api-key` or `DB_PASS_2`."""
    words = "_".join(_WORD.findall(name)).lower()
    return bool(_SECRET.search(words)) and not _HARMLESS.search(words)
