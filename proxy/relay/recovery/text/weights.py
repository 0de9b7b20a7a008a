"""Tells whether two workers are the same model. The name that they serve it under does not. No I/O."""

import hashlib
from itertools import pairwise
from typing import Self

import msgspec

from proxy.worker.launch import Launch, Model

OTHER_WEIGHTS = "The worker that would go on serves other weights, or is not known to serve the same."
# Replicas may differ in any other flag, as they do on cards of two sizes.
_MODEL_FLAGS = frozenset(
    {
        *("--revision", "--code-revision", "--quantization", "-q", "--hf-overrides", "--config"),
        *("--tokenizer", "--tokenizer-revision", "--tokenizer-mode", "--chat-template"),
    }
)


def _digest(facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


class Weights(msgspec.Struct, frozen=True):
    """Digests, since they go to other instances. None is a fact that this instance cannot know."""

    roots: str | None
    """Where the worker says that it loaded the model, and the adapter if one was asked for."""
    model: str | None = None
    flags: str | None = None

    @classmethod
    def of(cls, listing: list[Model] | None, asked_model: str | None, launch: Launch | None = None) -> Self:
        used = {str(model.root) for model in listing or () if not model.parent or model.id == asked_model}
        roots = None if listing is None else _digest(sorted(used))
        if launch is None or not launch.template:
            return cls(roots)
        words = [part for word in launch.command for part in word.split("=", 1)]
        flags = {
            flag: value for word, value in pairwise(words) if (flag := word.replace("_", "-")) in _MODEL_FLAGS
        }
        names_model = any("{model}" in word for word in launch.template)
        return cls(roots, _digest(launch.model) if names_model else None, _digest(sorted(flags.items())))

    def match(self, other: "Weights") -> bool:
        """Without the roots, too little is known to say so."""
        pairs = ((self.model, other.model), (self.flags, other.flags))
        return (
            self.roots is not None and self.roots == other.roots and all(a == b for a, b in pairs if a and b)
        )
