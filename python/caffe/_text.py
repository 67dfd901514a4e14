"""Users' names as text, as in tools/text.h."""

import re


def printable(name: str) -> str:
    r"""With control characters, and the bytes of a path that are not UTF-8, written like \x1B."""
    return re.sub(
        "[\0-\x1f\x7f-\x9f\udc80-\udcff]", lambda found: f"\\x{ord(found[0]) & 255:02X}", name
    )
