"""Puts the features together into a coordinator, and runs it as a service. It knows nothing of HTTP.

Start at `coordinator.py`, which builds every part and hands each one what it needs. `service.py` is the life
of `serve`, and `background_jobs.py` lists what runs unattended in it. `datastore_change.py` makes it start
over on another datastore, and `unsupported.py` refuses what a datastore cannot do. To open a coordinator,
call `api.in_process.open_coordinator`.
"""
