"""Repositories: the places that hold snapshots, which users call stores.

A repository keeps copies, their sidecars, small notes and the journal's blobs on any backend. Start with
`repository.py`, and then `claim.py`, which writes a new copy. `storage.py` opens the repositories that the
settings describe. `copies.py`, `sidecars.py`, `note_types.py`, `ownership.py` and `histories.py` do no I/O:
they define the stored formats, and decide whose a copy is and which history it belongs to.
"""
