"""Where a cluster keeps its data, and the formats of that data.

Start at `live`, the interface to the running datastore, and `files`, that to a snapshot's database. Behind
them, `etcd` talks to running members, `bbolt` reads and edits their snapshots, and `sqlite` does both for a
k3s server on SQLite. `revisions` is the type for the journal's changes. `stored_objects` decodes the
Kubernetes objects in the values, with `protobuf` for the wire format, and `protobuf_documents` and
`kube_schema` for the fields of built-in kinds.
"""
