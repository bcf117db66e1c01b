"""Rendering of the report's templates, and the digests that show whether a page is current."""

import io
from functools import cache
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from annotate.quality.scoring import CHECKS
from annotate.report import plots
from annotate.report.advice import CHECK_ADVICE, DISCARD_ADVICE
from annotate.report.statistics import compute_finite_quantile
from annotate.visualization.closeups import encode_data_url
from polarrig.utils.files import compute_fingerprint

_LOADER = PackageLoader("annotate.report", "data")
_TEMPLATES = Environment(
    loader=_LOADER, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)
_TEMPLATES.globals.update(
    CHECKS=CHECKS,
    CHECK_ADVICE=CHECK_ADVICE,
    DISCARD_ADVICE=DISCARD_ADVICE,
    plots=plots,
    compute_finite_quantile=compute_finite_quantile,
    encode_data_url=encode_data_url,
)


def render_template(name: str, /, **variables: object) -> str:
    """Render the template `name`, escaping all variables as HTML."""
    return _TEMPLATES.get_template(name).render(variables)


def format_digest_comment(*inputs: object) -> str:
    """Return a page's last line: a digest of `inputs`, the checks, the advice and the templates."""
    advice = repr((CHECK_ADVICE, DISCARD_ADVICE))
    return f"<!-- {compute_fingerprint(*inputs, CHECKS, advice, _read_template_sources())} -->"


def is_page_current(path: Path, digest_comment: str) -> bool:
    """Return whether the page exists and ends with `digest_comment`."""
    if not path.exists():
        return False
    with path.open("rb") as file:
        file.seek(max(file.seek(0, io.SEEK_END) - len(digest_comment), 0))
        return file.read() == digest_comment.encode()


@cache
def _read_template_sources() -> list[str]:
    return [_LOADER.get_source(_TEMPLATES, name)[0] for name in _LOADER.list_templates()]
