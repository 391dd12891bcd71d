"""Takes snapshots of etcd's members, and puts a copy in every store.

Start at `rounds.RoundRunner.run`, which is one round from top to bottom, and go on to `save.Saver.save`,
which is one member's save. `round_manager` starts rounds and remembers them. `replication` uploads later
what a remote store still lacks. `members` finds the members and compares their data.
"""
