"""Turns the ledger into the report of a period: its rounds, drills, restores, deletions and gaps.

Start at `reading.py`, which reads the stores. `clusters.py` sorts the entries by cluster, `summary.py` finds
the gaps, `wording.py` holds what the text and the HTML both say, and `html.py` draws the page.
"""
