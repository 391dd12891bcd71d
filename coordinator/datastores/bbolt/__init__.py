"""Reads and edits snapshot files with no etcd running. A snapshot is a bbolt database and its SHA-256.

Start at `check`, which walks a whole file and returns a `summary`, or at `edits`, which has the changes that
a restore makes. Below them, `mvcc` knows how etcd lays out its history, and `reader`, `writer` and `pages`
know bbolt.
"""
