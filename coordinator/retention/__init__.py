"""Decides which copies stay, removes the others, and protects held ones from all removal.

Start with `service`, which has the four operations: prune, delete, hold and release.

- `policy` decides what stays and why, and is where a retention rule is added. `former_histories` and
  `full_disk` make the plans for two special cases. None of the three does I/O.
- `prune` carries a plan out, and `delete` removes one snapshot by name. Both remove through `removal`.
- `holds` sets, finds and releases holds. `removal_announcements` makes a hold win a race with a removal.
- `name_lookup` finds the copies that a name stands for in a shared store.
- `sweep` removes outdated notes and the leftovers of interrupted work.
"""
