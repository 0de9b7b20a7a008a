"""A response as a file gave it."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class SavedResponse:
    body: bytes
    status: int = 200
    event_stream: bool = False
    type_is_known: bool = True
    """Whether `event_stream` may be held against what the request asked for."""
    broken: bool = False
    compressed: bool = False
    decompressed: bool = False
    """The head names an encoding that the body no longer has."""
    has_head: bool = False
    paste_note: str | None = None
    """For a body that was rebuilt from pasted text: what could not be judged."""
    logged: tuple[str, str] | None = None
    """For a capture of an answer that was not whole: the outcome and reason in the log."""
    has_gaps: bool = False
    """The paste shows that lines were left out of it."""
    lacks_done: bool = False
    """An SDK gave these chunks, and it keeps `[DONE]` to itself."""
