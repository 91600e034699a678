"""Text for people to read."""


class Text(str):
    """A string that a prompt or a notebook shows without quotes."""

    def __repr__(self) -> str:
        return str(self)
