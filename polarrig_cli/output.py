"""Output that several commands share."""

from collections.abc import Mapping, Sequence

import click


def print_status(message: str) -> None:
    """Print a progress message to standard error, so that standard output stays data."""
    click.echo(message, err=True)


def print_skipped_takes(reason_by_take: Mapping[str, str]) -> None:
    """Print the takes that a command left out, each with its reason."""
    for take_name, reason in reason_by_take.items():
        print_status(f"Left out: {take_name}: {reason}")


def print_incompatibilities(incompatibilities: Sequence[str]) -> None:
    """Print the ways in which a dataset differs from what the PHSPD authors' readers expect."""
    if incompatibilities:
        click.echo("Use manifest.json. The PHSPD authors' readers need changes, because:")
    for incompatibility in incompatibilities:
        click.echo(f"  {incompatibility}")


def print_empty_splits(splits: Sequence[str]) -> None:
    """Print the splits of a dataset that have no labelled frames."""
    for split in splits:
        click.echo(f"The {split} split is empty: no subject with labelled frames is in it.")


def exit_on_failed_takes(error_by_take: Mapping[str, str]) -> None:
    """Print each take's error, and exit with status 1 if there is any."""
    for take_name, error in error_by_take.items():
        print_status(f"Error: {take_name}: {error}")
    if error_by_take:
        raise SystemExit(1)
