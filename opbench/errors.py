"""Errors that are shown to users as a message, with no traceback."""

from collections.abc import Iterable


class OpbenchError(Exception):
    """Bad input: nothing can be judged. Holds one message for each problem found."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(self.problems)


class CaseError(Exception):
    """One case cannot be judged. It becomes an ERROR and the other cases still run."""


class Declined(Exception):
    """The backend cannot do this case. It becomes a SKIP."""


def shorten(text: str, limit: int = 60) -> str:
    """Quote a user's text for a message."""
    return repr(text if len(text) <= limit else text[:limit] + "...")


def suggest(found: str, choices: Iterable[str]) -> str:
    """The end of an "unknown name" message: the nearest choice, then all of them."""
    import difflib

    known = list(choices)
    if not known:
        return "there are none to choose from"
    nearest = difflib.get_close_matches(found[:100].lower(), known, n=1, cutoff=0.5)
    listing = "choose from " + ", ".join(known)
    return f"did you mean '{nearest[0]}'? ({listing})" if nearest else listing
