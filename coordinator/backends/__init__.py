"""Backends move bytes to and from one place: a directory, an S3 folder, or memory.

A backend knows nothing of snapshots. `repository` builds copies, sidecars and notes on top of any of them.
Start with `backend.py`, which states the contract. To add a backend, write one class like the one in
`memory.py`, and add it to the contract tests in `tests/backends`. `retries.py` and `deadlines.py` wrap the
calls of a backend, and `spool.py` is the growing file from which a snapshot is uploaded.
"""
