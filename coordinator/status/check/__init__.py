"""`coordinator check`: tries everything that backups depend on, and says how to fix what does not work.

Start with `run`, which calls the checks. Each subject has a module, whose checks return `findings.Finding`s
rather than raise, so that no check can stop another. Those that need the API's client are in `api/checks.py`.
"""
