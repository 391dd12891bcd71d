"""Benchmarks on the rig's real servers. docs/performance.md has the method and the figures.

Start at `__main__`, which lists them. Each is a module with a `run` function, and uses `measure` and
`report`.
"""
