"""A request's sampling parameters. No rule reads them: they are for whoever must reproduce an answer."""

import msgspec
from msgspec import Raw

from proxy.observe.decoding import NULL, Shape

Sampling = dict[str, int | float]

_MAX_NUMBER_BYTES = 32
# vLLM takes numbers in quotes too.
_NUMBER = msgspec.json.Decoder(int | float, strict=False)
_OTHER_NAMES = {"max_output_tokens": "max_tokens", "max_completion_tokens": "max_tokens"}


class SamplingFields(Shape):
    """Of two names for one parameter, the later wins, as in vLLM."""

    max_tokens: Raw = NULL
    max_output_tokens: Raw = NULL
    max_completion_tokens: Raw = NULL
    min_tokens: Raw = NULL
    n: Raw = NULL
    temperature: Raw = NULL
    top_p: Raw = NULL
    top_k: Raw = NULL
    min_p: Raw = NULL
    seed: Raw = NULL
    presence_penalty: Raw = NULL
    frequency_penalty: Raw = NULL
    repetition_penalty: Raw = NULL


def read_sampling(fields: SamplingFields) -> Sampling:
    """Those that the request gives as numbers."""
    sampling: Sampling = {}
    # A subclass's own fields come after these.
    for name, raw in zip(SamplingFields.__struct_fields__, msgspec.structs.astuple(fields), strict=False):
        if raw is not NULL and len(raw) <= _MAX_NUMBER_BYTES:
            try:
                number = _NUMBER.decode(raw)
            except (msgspec.DecodeError, ValueError):
                continue
            if abs(number) < 2**64:  # which NaN is not
                sampling[_OTHER_NAMES.get(name, name)] = number
    return sampling
