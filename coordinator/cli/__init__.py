"""The command line: one module for each command, named like it.

A command checks its arguments, calls a lower package and prints the result. It imports what is slow to load
only when it runs, so that `--help` is quick. Start at `program.py`, which lists the commands. They share
`settings.py` (every setting as a flag), `options.py`, `running.py`, `reports.py` and `output.py`.
"""
