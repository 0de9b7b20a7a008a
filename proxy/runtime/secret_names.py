"""Tells from the name of a field, header, flag or variable whether its value is a secret."""

import re
from functools import lru_cache

SCHEME = r"(?:bearer|basic|token)"
"""What may stand between such a name and the secret itself."""

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_LETTERS = re.compile(r"[a-z]+")
# These read a name's words, in lower case and joined by `_`. Most endings need not be a word of their own,
# as in `apikey` and PGPASSWORD.
_SECRET = re.compile(
    r"""(?: (?: secret | passw(?:or)?d | passphrase )s?
          | (?: access | admin | api | auth | bearer | hf | private | refresh | session ) _? (?:key|token)s?
        ) (?:_|$)
    | (?: keys? | token | credentials? | signature | bearer
        | authorization | authentication | cookies? | (?:^|_)(?:o?auth|creds|jwt|pass|pwd|sas|sig)
      ) (?:_(?:b|base|hash|header|json|pem|string|value|dev|prod|production|staging|test|read|write))? $""",
    re.VERBOSE,
)
# Not in lower case, where `thinking_token_budget` and its like are many.
_IN_A_VARIABLE = re.compile(r"_(?:KEY|TOKEN)_")
_TELLS_OF_ONE = re.compile(
    r"""(?:^|_) (?: arn | budget | count | dir | file | (?<!secret_)ids? | len | length | limit | name | path
                  | policy | size | ttl | type ) $""",
    re.VERBOSE,
)
_LOOK_ALIKE = re.compile(
    r"""(?:^|_) (?:
        # A model's tokens, and a listing's.
        (?: audio | bos | cls | decoded | end | eo[dst] | first | image | last | mask | max | min | next | pad
          | page | per | sep | special | start | stop | unk | video ) _?token
        # What is looked up or sorted by, and plain words.
      | (?: cache | foreign | hot | idempotency | mon | partition | public | sort | tur ) _?keys?
      | primary_?keys
        # One half of a pair, and what must go back to the model as it came.
      | ^keys? | ^(?:thought_)?signature
    ) $""",
    re.VERBOSE,
)


def _words(name: str) -> str:
    return "_".join(_WORD.findall(name)).lower()


@lru_cache(maxsize=1024)
def is_secret(name: str) -> bool:
    """Any spelling will do: `hf_token`, `accessToken`, `X-API-Key`, `--api-key` or `DB_PASS_2`."""
    # A capital need not begin a word, as in `APIKEYs`.
    words, runs = _words(name), "_".join(_LETTERS.findall(name.lower()))
    is_named = _SECRET.search(words) or _SECRET.search(runs) or _IN_A_VARIABLE.search(name)
    return bool(is_named) and not _TELLS_OF_ONE.search(words)


@lru_cache(maxsize=1024)
def is_secret_in_body(name: str) -> bool:
    """A body must stay fit to be sent again, so it keeps look-alikes, unless they are variables or flags."""
    return is_secret(name) and (
        name.isupper() or name.startswith("--") or not _LOOK_ALIKE.search(_words(name))
    )
