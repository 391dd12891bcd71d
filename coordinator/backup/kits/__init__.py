"""Writes this host's recovery kit, and keeps each store supplied with the kits that a restore needs.

Start at `service.py`. `collector.py` reads and encrypts the kit, `changes.py` decides whether it is new, and
`replica.py` writes, copies, repairs and renews the kits in one store.
"""
