"""The base class of the rig's JSON files: keys and take logs."""

from pathlib import Path
from typing import Self

from polarrig.utils.files import write_text
from polarrig.utils.strict_model import StrictModel


class JsonFileModel(StrictModel):
    """A validated, immutable model that is stored as one JSON file."""

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read and validate the file at `path`.

        Raises:
            PolarrigError: If the file does not hold a valid instance of this model.
        """
        return cls.from_json_file(path, "Check that this is the right file, or copy it again")

    def save(self, path: Path) -> None:
        """Write the model to `path` atomically."""
        write_text(path, self.model_dump_json(indent=2))

    def copy_with(self, **changes: object) -> Self:
        """Return a copy with the fields in `changes` replaced, without validating them."""
        return self.model_copy(update=changes)
