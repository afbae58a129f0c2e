"""Makes text that came from a peer or a user safe to show in an error, a log or a terminal."""


def plain(value: object, longest: int = 200) -> str:
    """`value` as text, cut short, with its control characters escaped."""
    text = str(value)
    if len(text) > longest:
        text = text[:longest] + "..."
    return text if text.isprintable() else repr(text)[1:-1]
