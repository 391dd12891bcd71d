"""Recovers one k3s or RKE2 server. It has run against stand-in programs only, and not on a live server.

Start at `procedure.py`, which has the steps. `inspection.py` checks the host before them. `setup.py` reads
the server's unit and settings, `overrides.py` decides which of them must change, and `reset.py` runs the
server's own restore. `peers.py` asks the other servers, and `instructions.py` has the text for the operator.
`sqlite.py` has what differs for a k3s server on SQLite.
"""
