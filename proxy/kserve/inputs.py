"""Turns an inference request's tensors into a completions request."""

import struct
from dataclasses import dataclass
from typing import Any

import msgspec

from proxy.exchange import EndedError, refusal

MAX_CHOICES = 128
MAX_NAME_CHARACTERS = 1024
INPUT_TYPES = {
    "text_input": "BYTES",
    "stream": "BOOL",
    "streaming": "BOOL",
    "sampling_parameters": "BYTES",
    "exclude_input_in_output": "BOOL",
    "return_finish_reason": "BOOL",
}
OUTPUTS = ("text_output", "finish_reason")
_SET_BY_TENSORS = ("model", "prompt", "prompt_embeds")
# tritonclient puts these among the parameters for Triton's scheduler.
_NOT_FOR_SAMPLING = ("priority", "timeout", "sequence_", "triton_")
_MAX_QUOTED_CHARACTERS = 64
# Each costs a hundred bytes or more once decoded. A bias for every token of a vocabulary still fits.
_MAX_JSON_VALUES = 500_000


@dataclass(frozen=True, slots=True)
class Inference:
    """A KServe request, turned into a completions request."""

    model: str
    body: bytes
    n: int
    streams: bool
    echo: str
    """Goes before each choice's text."""
    outputs: tuple[str, ...]


def invalid(message: str) -> EndedError:
    return refusal(400, "bad_request", message)


def _quoted(name: str) -> str:
    return repr(name[:_MAX_QUOTED_CHARACTERS])


def _from_raw(name: str, raw: bytes) -> bytes | bool:
    if INPUT_TYPES[name] == "BOOL":
        if len(raw) != 1:
            raise invalid(f"Input '{name}' must be one raw byte, not {len(raw)}.")
        return raw != b"\0"
    if len(raw) < 4 or struct.unpack_from("<I", raw)[0] != len(raw) - 4:
        raise invalid(f"Input '{name}' must be a 4-byte little-endian length, then exactly that many bytes.")
    return raw[4:]


def _from_contents(name: str, contents: Any) -> bytes | bool:
    field = "bool_contents" if INPUT_TYPES[name] == "BOOL" else "bytes_contents"
    values = getattr(contents, field)
    if len(values) != 1 or len(contents.ListFields()) != 1:
        raise invalid(f"Input '{name}' must have exactly one element, in {field} or raw_input_contents.")
    value: bytes | bool = values[0]
    return value


def _check_tensor(tensor: Any, seen: dict[str, Any]) -> str:
    name: str = tensor.name
    if name not in INPUT_TYPES:
        raise invalid(f"Input {_quoted(name)} is unknown. The inputs are {', '.join(INPUT_TYPES)}.")
    if name in seen or (name.startswith("stream") and seen.keys() & {"stream", "streaming"}):
        raise invalid(
            f"Input '{name}' is repeated. Send each input once, and only one of stream and streaming."
        )
    if tensor.datatype != INPUT_TYPES[name]:
        raise invalid(f"Input '{name}' must have type {INPUT_TYPES[name]}, not {_quoted(tensor.datatype)}.")
    shapes = [[1], [1, 1]] if INPUT_TYPES[name] == "BYTES" else [[1]]
    if tensor.shape[:3] not in shapes:
        raise invalid(
            f"Input '{name}' must have shape {' or '.join(map(str, shapes))}, not {tensor.shape[:8]}."
        )
    return name


def _read_tensors(request: Any) -> dict[str, Any]:
    raws = request.raw_input_contents
    values: dict[str, Any] = {}
    for position, tensor in enumerate(request.inputs):
        name = _check_tensor(tensor, values)
        if raws and (len(raws) != len(request.inputs) or tensor.contents.ListFields()):
            raise invalid(
                f"Input '{name}': raw_input_contents must hold all inputs or none. "
                f"It has {len(raws)} entries for {len(request.inputs)} inputs, and none may be typed as well."
            )
        value = _from_raw(name, raws[position]) if raws else _from_contents(name, tensor.contents)
        try:
            values[name] = value.decode() if isinstance(value, bytes) else value
        except UnicodeDecodeError:
            raise invalid(f"Input '{name}' must be UTF-8.") from None
    if "text_input" not in values:
        raise invalid("Input 'text_input' is missing. Send the prompt as BYTES of shape [1].")
    return values


def _json_object(text: str, what: str) -> dict[str, Any]:
    if len(text) > _MAX_JSON_VALUES and sum(map(text.count, ",[{")) > _MAX_JSON_VALUES:
        raise invalid(f"{what} may have at most {_MAX_JSON_VALUES} commas and opening brackets. Send less.")
    try:
        return msgspec.json.decode(text.removeprefix("\ufeff").strip() or "{}", type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        raise invalid(f'{what} must be a JSON object, such as {{"max_tokens": 64}}.') from None


def _read_sampling(request: Any, values: dict[str, Any]) -> dict[str, Any]:
    """Numbers and booleans given as strings pass as they are: vLLM casts them as Triton does."""
    if "sampling_parameters" in values:
        sampling = _json_object(values["sampling_parameters"], "Input 'sampling_parameters'")
    else:
        sampling = {
            key: getattr(parameter, kind)
            for key, parameter in request.parameters.items()
            if not key.startswith(_NOT_FOR_SAMPLING) and (kind := parameter.WhichOneof("parameter_choice"))
        }
    for key in _SET_BY_TENSORS:
        if key in sampling:
            raise invalid(f"Input 'sampling_parameters' may not hold {key}. Use model_name and text_input.")
    if isinstance(nested := sampling.get("structured_outputs"), str):
        sampling["structured_outputs"] = _json_object(nested, "structured_outputs in 'sampling_parameters'")
    return sampling


def _read_outputs(request: Any, values: dict[str, Any]) -> tuple[str, ...]:
    wanted = {output.name for output in request.outputs}
    if unknown := wanted.difference(OUTPUTS):
        raise invalid(f"Output {_quoted(min(unknown))} is unknown. The outputs are {', '.join(OUTPUTS)}.")
    wanted = wanted or set(OUTPUTS)
    if "return_finish_reason" in values:
        wanted = wanted | {"finish_reason"} if values["return_finish_reason"] else wanted - {"finish_reason"}
    return tuple(name for name in OUTPUTS if name in wanted)


def read_inference(request: Any, *, may_stream: bool) -> Inference:
    for field in ("id", "model_name"):  # each reply repeats them
        if len(getattr(request, field)) > MAX_NAME_CHARACTERS:
            raise invalid(f"The request's {field} may have at most {MAX_NAME_CHARACTERS} characters.")
    values = _read_tensors(request)
    streams = values.get("stream") or values.get("streaming") or False
    if streams and not may_stream:
        raise invalid("Input 'stream' must be false in ModelInfer. Use ModelStreamInfer to stream.")
    echoes = not values.get("exclude_input_in_output", True)
    if streams and echoes:
        raise invalid("Input 'exclude_input_in_output' must be true, or left out, when streaming.")
    sampling = _read_sampling(request, values)
    n = str(1 if sampling.get("n") is None else sampling["n"]).removesuffix(".0")
    if not (n.isascii() and n.isdecimal() and len(n) < 10 and 1 <= int(n) <= MAX_CHOICES):
        raise invalid(f"n in input 'sampling_parameters' must be a whole number from 1 to {MAX_CHOICES}.")
    model = str(sampling.pop("lora_name", None) or request.model_name)
    if len(model) > MAX_NAME_CHARACTERS:
        raise invalid(f"lora_name may have at most {MAX_NAME_CHARACTERS} characters.")
    prompt = values["text_input"]
    ours = {"model": model, "prompt": prompt, "stream": True, "stream_options": {"include_usage": True}}
    body = msgspec.json.encode(sampling | ours)
    return Inference(model, body, int(n), streams, prompt if echoes else "", _read_outputs(request, values))
