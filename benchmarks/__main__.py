"""Run the benchmarks, each in its own process.

    python -m benchmarks [--quick]

The quick form takes about 13 minutes on two idle cores, and the full one takes hours.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

_QUICK_COMMAND_LINES = (
    "speed throughput",
    "real_take",
    "whole_job speed",
    "shelf",
    "association growth kinects",
    *(f"commands {part} --quick" for part in ("takes", "sets", "footage", "boards", "rig")),
)
_SCRIPTS_WITH_ARGUMENTS = {
    "__main__",
    "pose2sim_job",
    "motion_consumers",
    "second_model",
    "sfp_encoders",
    "sfp_gpu",
    "time_function",
}


def list_scripts() -> list[str]:
    """Return the names of the modules that run without arguments."""
    paths = sorted(Path(__file__).parent.glob("*.py"))
    names = (path.stem for path in paths if 'if __name__ == "__main__":' in path.read_text())
    return [name for name in names if name not in _SCRIPTS_WITH_ARGUMENTS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="run only the headline figures")
    failed_lines, start_s = [], time.monotonic()
    for line in _QUICK_COMMAND_LINES if parser.parse_args().quick else list_scripts():
        print(f"\n== {line}, at {time.monotonic() - start_s:.0f} s", flush=True)
        if subprocess.run([sys.executable, "-m", *f"benchmarks.{line}".split()]).returncode:
            failed_lines.append(line)
    print(f"\nFinished after {time.monotonic() - start_s:.0f} s.")
    sys.exit(f"These benchmarks failed: {', '.join(failed_lines)}" if failed_lines else 0)


if __name__ == "__main__":
    main()
