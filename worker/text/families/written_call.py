"""One call while the model writes it, whatever its syntax and whichever lane reads it."""

from dataclasses import dataclass, field


@dataclass(eq=False)
class WrittenCall:
    name: str = ""  # Empty until it is known.
    pieces: list[str] = field(default_factory=list)  # Of the arguments, as JSON.
    length: int = 0
    is_open: bool = True
    is_cut: bool = False  # The answer ended inside it, and not because the model ended its turn.
    is_mended: bool = False
    is_broken: bool = False  # Its syntax. The arguments then end with what the model wrote.
    source: str = ""  # The model's own text, from where the call could be asked for again.

    @property
    def arguments(self) -> str:
        return "".join(self.pieces)

    def write(self, arguments: str) -> None:
        if arguments and self.is_open:
            self.pieces.append(arguments)
            self.length += len(arguments)

    def close(self, is_cut: bool = False) -> None:
        """Only the first call counts."""
        if not (self.length or is_cut or self.is_broken):
            self.write("{}")
        if self.is_open:
            self.is_open, self.is_cut = False, is_cut
