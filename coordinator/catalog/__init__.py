"""Keeps the catalog equal to the stores: one ETCDSnapshotFile and one ConfigMap entry for each copy.

These are the objects that k3s writes and that kubectl and Rancher read. Start with `writer.Catalog`, which
the rest of the program tells about copies.

- `queue` holds the pending writes, and retries them. `writer` and `config_map` carry them out.
- `reconciler` compares the catalog with the stores, and queues what differs.
- `scope` says which records are this process's to change. A store without a `record_kind` has none, and
  neither has a copy of SQLite.
- `snapshot_file`, `config_map_entries` and `crd` hold k3s's formats, and do no I/O.
- `kube_client` makes the API requests.
"""
