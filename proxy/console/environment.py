"""The admin port's address and token. It does without `proxy.settings`, which is slow to import."""

import re
from collections.abc import Mapping

from proxy.runtime.address import Address, parse_address
from proxy.runtime.values import PREFIX, SettingsError, tidy

LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_DEFAULT_ADDRESS = "127.0.0.1:8081"
_UNFIT_FOR_A_HEADER = re.compile("[\x00-\x08\x0a-\x1f\x7f\ud800-\udfff]")


def admin_address(flag: str | None, environ: Mapping[str, str]) -> Address:
    # An empty flag is an unset variable in a script, which must not reach the default instance.
    if flag is None:
        name = f"{PREFIX}ADMIN_LISTEN"
        text = tidy(environ.get(name, "")) or _DEFAULT_ADDRESS
    else:
        name, text = "--admin", re.sub(r"^(http://[^/?#]+).*", r"\1", flag.strip())
    try:
        return parse_address(text)
    except ValueError as error:
        raise SettingsError(
            f"{name} is not valid: {error}. Example: 127.0.0.1:8081 or unix:admin.sock"
        ) from None


def admin_token(environ: Mapping[str, str]) -> str | None:
    token = tidy(environ.get(f"{PREFIX}ADMIN_TOKEN", ""), keep_comment=True)
    if _UNFIT_FOR_A_HEADER.search(token):
        raise SettingsError(f"{PREFIX}ADMIN_TOKEN has a line break or another odd character. Copy it again.")
    return token or None
