"""Run a polarrig command, and time the public function behind it in the same process.

    python -m benchmarks.time_function RESULT FUNCTION ARGUMENT...

FUNCTION is a name that `polarrig` exports. The file RESULT receives its wall time in seconds.
"""

import sys
import time
from collections.abc import Callable
from inspect import isgenerator
from pathlib import Path
from typing import Any

import polarrig
from polarrig_cli.main import main


def install_timer(name: str, result_path: Path) -> None:
    """Wrap `polarrig.<name>`, so that each call writes its wall time to `result_path`."""
    function: Callable[..., Any] = getattr(polarrig, name)

    def call_with_timing(*args: Any, **kwargs: Any) -> Any:
        start_s = time.perf_counter()
        result = function(*args, **kwargs)
        result = list(result) if isgenerator(result) else result
        result_path.write_text(str(time.perf_counter() - start_s))
        return result

    # A command imports the function from its module, or from any package above that.
    parts = function.__module__.split(".")
    for module in [sys.modules[".".join(parts[: end + 1])] for end in range(len(parts))]:
        if vars(module).get(function.__name__) is function:
            setattr(module, function.__name__, call_with_timing)
    setattr(polarrig, name, call_with_timing)


if __name__ == "__main__":
    result_file, function_name, *arguments = sys.argv[1:]
    install_timer(function_name, Path(result_file))
    main(arguments)
