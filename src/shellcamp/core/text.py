"""Shortening long output."""


def head_and_tail(text: str, limit: int) -> str:
    """Keep `limit` characters, half from each end, and say that the rest was cut."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[... output cut ...]\n{text[len(text) - half :]}"
