"""Runs etcd and its restore tool on a private copy of some data, away from live data and the network.

Drills use it to boot a snapshot, `rescue` to apply a member's log, and `restore` to make data directories.
Start with `server.py`. `programs.py` chooses the binaries, `arguments.py` filters the user's etcd-arg values,
and `workspace.py` makes sure that no process or file is left behind.
"""
