"""The names of the people in a take that shows several.

Labels, review decisions and exported files are stored under such a name, as they are under the
take's own name if it has one subject.
"""

import re

_PERSON_NAME_PATTERN = re.compile(r"(.+)_person([1-9][0-9]{0,5})", re.DOTALL)


def format_person_name(take: str, person: int | None) -> str:
    """Return `<take>_person<person>`, or `take` if `person` is None. People count from 1."""
    return take if person is None else f"{take}_person{person}"


def parse_person_name(name: str) -> tuple[str, int | None]:
    """Invert `format_person_name`."""
    match = _PERSON_NAME_PATTERN.fullmatch(name)
    return (match[1], int(match[2])) if match else (name, None)
