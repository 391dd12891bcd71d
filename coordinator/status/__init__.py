"""Tells people and monitors whether the cluster is protected: the status, `check`, metrics and heartbeat.

Start with `service`, which gathers the facts into an `evidence.Evidence`. From that, with no I/O, `verdict`
finds the verdict and its reasons, and `assessment` fills in the rest of the `models.Status`.

To add a status reason:

- If it is about one store, add a rule to `store_rules`. `store_reader` gathers a store's facts.
- If it is about the recovery kit, add a rule to `rebuild`. `check` and the metrics then have it too.
- If it follows from the stored copies, the rounds or the schedule, add a rule to `verdict.reasons`.
- If another part of the program knows it, give that part an `async def reasons()`, and add that to the
  list `reason_sources` in `app/coordinator.py`. `Replicator.reasons` is an example.

`metrics` is the only module that imports prometheus_client. `listing` is the reply of `coordinator ls`.
"""
