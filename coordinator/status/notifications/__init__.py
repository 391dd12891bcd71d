"""Tells people, through Apprise, when the verdict changes, when something fails, and when it heals.

Start at `notifier.py`. It learns what is wrong from `failures.py` and `observer.py`, and `incidents.py`
decides whether that is news. `outbox.py` delivers each message to the `receivers.py`, and retries.
"""
