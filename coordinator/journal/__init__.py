"""The journal: a log of every change in etcd between snapshots, for point-in-time recovery.

With it, a disaster loses about one `journal-interval` of writes (the RPO), and any recent revision can be
restored. Start at `service`, which runs in `serve`. There `recorder` watches etcd and writes the changes as
*segments* (`segments` for their names, `frames` for their bytes, `segment_store` for their storage).
`windows` says which points can be restored from which base snapshot, and `replay` reads the changes back for
a restore.

A *timeline* is one unbroken run of recorded changes. Some fields and parameters call it `stretch`.
"""
