"""The HTTP API: its routes, its server, its client and the status page.

Start at `routes.py`, the one table of routes. A request passes `connections.py`, `middleware.py` and
`access.py` on the way to `handlers.py`, and `server.py` puts those together. Commands go through
`dispatch.py`, which picks `client.py` if a service runs, and otherwise `open_coordinator` in `in_process.py`.
"""
