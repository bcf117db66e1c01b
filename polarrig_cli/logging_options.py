"""The `-v` and `--debug` options, which every command accepts."""

import logging

import click

_PACKAGES = (
    *("annotate", "calibration", "capture", "fitting"),
    *("polarrig", "polarrig_cli", "sfp_models", "simulation"),
)


class _StandardErrorHandler(logging.Handler):
    """Writes to the current `sys.stderr`, which a progress bar replaces while it is drawn."""

    def emit(self, record: logging.LogRecord) -> None:
        click.echo(self.format(record), err=True)


_HANDLER = _StandardErrorHandler()


def set_log_level(level: int) -> None:
    """Print polarrig's own log records from `level` upwards to standard error."""
    prefix = "%(asctime)s %(levelname)s %(name)s: " if level <= logging.DEBUG else ""
    _HANDLER.setFormatter(logging.Formatter(f"{prefix}%(message)s"))
    for package in _PACKAGES:
        logger = logging.getLogger(package)
        logger.setLevel(level)
        logger.addHandler(_HANDLER)


def add_logging_options(command: click.Command) -> click.Command:
    """Add `-v` and `--debug` to `command` and its subcommands, once, and return it."""
    if not any(parameter.name == "debug" for parameter in command.params):
        command.params += [
            _create_option(["-v", "--verbose"], logging.INFO, "Log each step."),
            _create_option(["--debug"], logging.DEBUG, "Log details and tracebacks."),
        ]
    for subcommand in command.commands.values() if isinstance(command, click.Group) else ():
        add_logging_options(subcommand)
    return command


def _create_option(flags: list[str], level: int, description: str) -> click.Option:
    def lower_log_level(_context: click.Context, _option: click.Parameter, is_set: bool) -> None:
        if is_set:
            set_log_level(min(level, logging.getLogger("polarrig").getEffectiveLevel()))

    return click.Option(
        flags, is_flag=True, expose_value=False, callback=lower_log_level, help=description
    )
