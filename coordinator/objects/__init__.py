"""Lists, compares and brings back single Kubernetes objects from snapshots and the journal.

Start with `inspector.py`, which the `objects`, `diff`, `history` and `undelete` commands call.
`selection.py` names and selects objects as kubectl does.
`contents.py` reads them from a snapshot, and `history.py` follows them through the journal.
`undelete_plan.py` decides what to create again, and `undelete.py` does that through the API server, after
`encryption_at_rest.py` has decrypted the stored values.
"""
