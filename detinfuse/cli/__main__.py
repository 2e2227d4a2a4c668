"""Entry point for `python -m detinfuse.cli`, which `study` uses to start its subprocesses."""

from detinfuse.cli import main

if __name__ == "__main__":
    main()
