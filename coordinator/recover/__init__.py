"""Brings a whole cluster back: `recover plan`, `apply` and `undo`, and the steps that `restore` prints.

`planning/` makes the `Plan` of `plan.py`. `apply.py` checks a host and runs the steps of a `Procedure`, which
`kubeadm/` and `k3s/` provide, and `undo.py` takes them back. Every change to a host's files goes through
`progress.py`. For a restore by hand, `next_steps.py` and `steps.py` build shell commands, and run none.
"""
