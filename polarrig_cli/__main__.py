"""The entry point of `python -m polarrig_cli`, which `torchrun` uses."""

from polarrig_cli.main import main

if __name__ == "__main__":
    main(prog_name="polarrig")
