"""Snapshot files, read and changed with no etcd running. They are bbolt databases with a SHA-256 trailer."""
