"""The SQLite database in which a single k3s server keeps its data, through kine.

`table` describes kine's table, and opens a database. `live` presents the running server's database as a
cluster of one member, `connection` reads it, and `online_copy` copies it while the server writes. `file`
checks, reads and edits such a copy.
"""
