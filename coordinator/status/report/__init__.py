"""Turns the ledger into the evidence for an audit. `coordinator report` prints it."""
