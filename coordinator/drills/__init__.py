"""Proves that backups can be restored: the `verify` command, and the scheduled restore drills of `serve`.

Start at `verify`, which checks one copy at the depth checksum, pages or boot. `verify_journal` does the same
for point-in-time recovery. `on_demand` runs the first for the command. `service` runs both on a schedule,
each in a `child_process`, on the copies that `choice` picks.
"""
