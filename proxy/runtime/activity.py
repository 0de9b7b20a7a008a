"""What open requests have done lately. The charts read it, so that a long stream shows before it ends."""

import msgspec


class Activity(msgspec.Struct, gc=False):
    started: int = 0
    events: int = 0
    first_tokens: int = 0
    first_token_s: float = 0
    """Their sum."""
    longest_first_token_s: float = 0

    def note_first_token(self, waited_s: float) -> None:
        self.first_tokens += 1
        self.first_token_s += waited_s
        self.longest_first_token_s = max(self.longest_first_token_s, waited_s)

    def add(self, more: "Activity") -> None:
        self.started += more.started
        self.events += more.events
        self.first_tokens += more.first_tokens
        self.first_token_s += more.first_token_s
        self.longest_first_token_s = max(self.longest_first_token_s, more.longest_first_token_s)

    def clear(self) -> None:
        self.started = self.events = self.first_tokens = 0
        self.first_token_s = self.longest_first_token_s = 0
