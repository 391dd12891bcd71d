"""Building blocks that every other package uses. Nothing here knows the settings or imports another package.

Start with `errors`, which defines how failures are reported, and `names`, which holds k3s's naming rules.
Those two, `times`, `durations`, `cron`, `backoff` and `timeouts` do no I/O. The rest:

- `tasks`, `threads`, `scheduler`: running async work, blocking work and scheduled jobs.
- `files`, `disks`: atomic file writes, and timeouts for directories that may hang.
- `sqlite_files`: the header of a SQLite database, and the files beside it.
- `network`, `http_failures`: TLS contexts, and explanations of failed HTTP requests.
- `logs`, `streams`, `memory`: setting up the process.
- `models`: types that the API models of several packages share.
"""
