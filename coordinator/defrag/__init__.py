"""Defragments etcd, one member at a time.

Start at `service.py`, which owns the runs. `run.py` has the steps of a run, `members.py` those of one member,
and `plan.py` decides what is to be done.
"""
