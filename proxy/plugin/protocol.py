"""What tailrace and its plugin say to each other. No I/O.

A request's HEADER asks for one of three things:

- `hello`: the answer's HEADER is `ready VERSION VLLM [outdated]` or `unable OBSTACLE [NAME]`. It is
  outdated if the model's files or vLLM have changed on disk since the start.
- `report`: each event of the stream comes after COMMENT lines that tell what led to it. The first is a
  `Prompt`, and each other is a `ChoiceOutput`, ABORTED, FAILED or `unable OBSTACLE`.
- `resume`: FIELD in the body has an earlier attempt's `Prompt` and `ChoiceOutput` lines. The whole stream is
  sent again and goes on, with reports. The answer's HEADER is `resumed`, or `unable OBSTACLE` with a 409.
"""

import re
from typing import NamedTuple

VERSION = 1
HEADER = "X-Tailrace-Plugin"
FIELD = "tailrace_resume"
COMMENT = ": tokens "
ABORTED = "aborted"
FAILED = "failed"
"""Unlike an abort, every dialect shows this in an event of its own."""
OUTDATED = " outdated"
OBSTACLES = {
    "missing": "This vLLM lacks a name that the plugin needs.",
    "no_text": "The model does not generate one token after another.",
    "trial": "The plugin's trial did not resume a short answer.",
    "grammar": "The plugin's trial did not resume an answer under a grammar.",
    "logprobs": "The request asks for logprobs, which its token ids cannot bring back.",
    "prompts": "The request has several prompts or turns, whose events come in no fixed order.",
    "form": "The request is not a stream from a prompt of token ids.",
    "changed": "The worker that would go on has other weights, or makes another prompt of the request.",
    "ids": "The token ids do not fit the request or the model.",
    "fault": "The plugin failed. See the worker's output.",
}
_PROMPT = re.compile(r"prompt (\d{1,9}) (\d{1,9}) (\d{1,9}) ([0-9a-f]{64})", re.ASCII)
_OUTPUT = re.compile(r"(\d{1,6}):([\d,]*)(?:(stop|length|repetition)(?::(\w{1,32}))?)?", re.ASCII)


class ObstacleError(ValueError):
    """Its text is a key of OBSTACLES."""


class Prompt(NamedTuple):
    tokens: int
    cached_tokens: int
    cache_creation_tokens: int
    digest: str
    """Of the prompt's ids, its images and the weights."""

    def line(self) -> str:
        return "prompt " + " ".join(map(str, self))

    @classmethod
    def read(cls, line: str) -> "Prompt":
        if not (found := _PROMPT.fullmatch(line)):
            raise ObstacleError("ids")
        return cls(int(found[1]), int(found[2]), int(found[3]), found[4])


class ChoiceOutput(NamedTuple):
    """What vLLM's parsers were given in one step, for one choice. Their events depend on these steps."""

    choice: int
    ids: list[int]
    finish_reason: str | None = None
    stop_reason: int | str | None = None

    def line(self) -> str:
        """A comma follows each id, so that counting commas counts tokens."""
        stop = "" if self.stop_reason is None else f":{self.stop_reason}"
        return f"{self.choice}:{''.join([f'{one},' for one in self.ids])}{self.finish_reason or ''}{stop}"

    @classmethod
    def read(cls, line: str) -> "ChoiceOutput":
        if not (found := _OUTPUT.fullmatch(line)):
            raise ObstacleError("ids")
        (*ids, rest), stop = found[2].split(","), found[4]
        if rest or not (ids or found[3]) or not all(0 < len(one) < 10 for one in ids):
            raise ObstacleError("ids")
        return cls(int(found[1]), [*map(int, ids)], found[3], int(stop) if stop and stop.isdigit() else stop)


def obstacle_in(said: str) -> str | None:
    """The sentence for an `unable`. Only a dotted name is taken from the worker's own words."""
    if not (found := re.fullmatch(r"unable (\w+)(?: ([\w.]{1,200}))?", said, re.ASCII)):
        return None
    sentence = OBSTACLES.get(found[1], OBSTACLES["fault"])
    return f"{sentence[:-1]}: {found[2]}." if found[2] else sentence
