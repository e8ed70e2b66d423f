"""What a case file may hold, and the checks that a scan of its text can make far faster than a parser."""

import re

MAX_BYTES = 8 << 20
MAX_DEPTH = 32
MAX_CASES = 100_000
# Items in a file's lists; and, counted apart, values that its aliases add.
MAX_VALUES = 2_000_000
# Keys and values in one case, not counting the numbers under `values`.
MAX_CASE_VALUES = 500_000
MAX_KEYS = 10_000
MAX_TEXT = 10_000

TOO_MANY_CASES = f"more than the limit of {MAX_CASES:,} cases"
_DOCUMENT = re.compile(r"\n---\s+[^\s#-]")
_FIRST_ENTRY = re.compile(r"\ncases: *(?:#.*)?\r?\n(?: *(?:#.*)?\r?\n)*+( *- )")
_NEXT_FLOW_ENTRY = re.compile(r"\},\s*\{")
_TOP_LEVEL = re.compile(r"\n(?:[^\s#-]|---)")


class Refused(Exception):
    """The rest of the file cannot be read."""

    def __init__(self, line: int, message: str) -> None:
        self.line, self.message = line, message


def scan(text: str) -> None:
    """Refuse a text that is plainly over a limit. These counts may fall short; the parser's are exact."""
    if text.count(",") > MAX_VALUES:
        raise Refused(1, f"more than the limit of {MAX_VALUES:,} values; move large tensors to .npy files")
    if text.count("{") > MAX_CASES and len(_NEXT_FLOW_ENTRY.findall(text)) >= MAX_CASES:
        raise Refused(1, f"this file lists {TOO_MANY_CASES}")
    if text.count("\n") < MAX_CASES:
        return
    text = "\n" + text
    starts_unmarked = text[1].isalpha()
    if starts_unmarked + len(_DOCUMENT.findall(text)) > MAX_CASES:
        raise Refused(1, f"the documents of this file give {TOO_MANY_CASES}")
    if first := _FIRST_ENTRY.search(text):
        after = _TOP_LEVEL.search(text, first.end())
        if text.count("\n" + first[1], first.start(), after.start() if after else None) > MAX_CASES:
            raise Refused(text.count("\n", 0, first.start()) + 1, f"this list gives {TOO_MANY_CASES}")
