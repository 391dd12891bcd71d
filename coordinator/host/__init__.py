"""Knows the host on which this process runs: how k3s, RKE2 or kubeadm is installed there, and its files.

`installation.py` reads the facts that change a restore, and `kit_files.py` collects the recovery kit of
`kit.py`. Only `machine.py` acts on the host: a recovery runs programs and controls systemd through it.
"""
