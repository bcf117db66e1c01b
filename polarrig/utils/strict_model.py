"""The pydantic base class of settings and JSON files, with actionable validation errors."""

import json
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from polarrig.errors import PolarrigError
from polarrig.utils.files import MAX_TEXT_BYTES, read_text

STRICT_CONFIG = ConfigDict(
    frozen=True, extra="forbid", allow_inf_nan=False, validate_by_name=True, serialize_by_alias=True
)


class StrictModel(BaseModel):
    """An immutable model that rejects unknown keys and non-finite numbers.

    A field is stored under its name, or under its `alias` if it has one.
    """

    model_config = STRICT_CONFIG

    @classmethod
    def has_key(cls, key: str) -> bool:
        """Return whether `key` is the name or the alias of a field."""
        fields = cls.model_fields
        return key in fields or any(field.alias == key for field in fields.values())

    @classmethod
    def from_dict(cls, values: object, source: Path | str) -> Self:
        """Validate parsed TOML or JSON.

        Args:
            values: The parsed document.
            source: The file or option that `values` came from, for error messages.

        Raises:
            PolarrigError: `values` is invalid, or its `version` is newer than the model's.
        """
        version = values.get("version") if isinstance(values, dict) else None
        version_field = cls.model_fields.get("version")
        if version_field and isinstance(version, int) and version > version_field.default:
            raise PolarrigError(
                f"{source} is from a newer polarrig: it has version {version}, and the latest "
                f"supported version is {version_field.default}. Upgrade polarrig to read it."
            )
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            details = error.errors()[0]
            location = ".".join(map(str, details["loc"])) or "top level"
            raise PolarrigError(
                f"{source}, at {location}: {cls._describe_error(details)}. Correct it there."
            ) from error

    @classmethod
    def from_json_file(
        cls, path: Path, remedy: str = "Restore it from a backup", max_bytes: int = MAX_TEXT_BYTES
    ) -> Self:
        """Read and validate a JSON file.

        Args:
            path: The file to read.
            remedy: Advice for the error message if the file is not valid JSON.
            max_bytes: Maximum file size.

        Raises:
            PolarrigError: The file is unreadable, too large, not JSON or fails validation.
        """
        try:
            return cls.from_dict(json.loads(read_text(path, max_bytes)), path)
        except (json.JSONDecodeError, RecursionError) as error:
            raise PolarrigError(f"{path} is damaged ({error}). {remedy}.") from error

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        """Reject the first unknown key, and suggest a similar field name or list them all."""
        for key in values if isinstance(values, dict) else ():
            if not cls.has_key(key):
                stored_keys = [field.alias or name for name, field in cls.model_fields.items()]
                similar = get_close_matches(key.lower(), stored_keys, n=1, cutoff=0.7)
                names = ", ".join(stored_keys)
                hint = f"the nearest is {similar[0]!r}" if similar else f"expected one of: {names}"
                raise PydanticCustomError(
                    "unknown_key",
                    "there is no setting {quoted}; {hint}",
                    {"key": key, "quoted": repr(key), "hint": hint},
                )
        return values

    @classmethod
    def _describe_error(cls, details: ErrorDetails) -> str:
        """Return the cause of a validation error, in terms of TOML tables where that helps."""
        if details["type"] == "union_tag_not_found":
            return f"{details['ctx']['discriminator']} is missing"
        if details["type"] == "unknown_key":
            key = details["ctx"]["key"]
            if (table_path := next(cls._find_tables_with_key(key), None)) is not None:
                if table_path:
                    return f"the setting {key!r} belongs under [{'.'.join(table_path)}]"
                return f"the setting {key!r} belongs at the top, before any table"
        return details["msg"].removeprefix("Value error, ")

    @classmethod
    def _find_tables_with_key(cls, key: str) -> Iterator[tuple[str, ...]]:
        """Yield the relative path of every table, this or a nested one, that has a field `key`."""
        if key in cls.model_fields:
            yield ()
        for name, field in cls.model_fields.items():
            prefix = (name, "NAME") if get_origin(field.annotation) is dict else (name,)
            for model in find_nested_models(field.annotation):
                yield from (prefix + suffix for suffix in model._find_tables_with_key(key))


def find_nested_models(annotation: Any) -> Iterator[type[StrictModel]]:
    """Yield every `StrictModel` subclass that occurs in a type annotation."""
    if isinstance(annotation, type) and issubclass(annotation, StrictModel):
        yield annotation
    for argument in get_args(annotation):
        yield from find_nested_models(argument)
