"""Turns a stored snapshot, or a moment in the journal, into a snapshot file or an etcd data directory.

Start with `restorer.py`, which runs these three steps for the `fetch` and `restore` commands:

1. Find. `find.py` turns a name, a path, a URL or `latest` into the `sources.py` to try, best first.
   `latest.py` decides what `latest` means. `point_in_time.py` finds a moment in the journal, and the
   snapshot to which the journal is applied.
2. Load. `loading.py` reads the first intact source into a temporary file. `unpack.py` streams the bytes
   through `decryption.py` and `decompression.py` and checks their hashes. `consistency.py` checks that name,
   sidecar and content belong together.
3. Write. `revision_bump.py` prepares the database for a new cluster. Then `output_files.py` gives the file
   its name, or `data_directory.py` makes data directories from it. Nothing is ever overwritten.

Meanwhile `holds.py` keeps retention from removing the snapshots in use. `config.py` has the settings that
all this needs. `rescue.py` makes a snapshot from a stopped member's data, with `temporary_etcd`.
"""
