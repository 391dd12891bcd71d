"""Bringing a whole cluster back up from what `restore` or `rescue` has written.

`steps.py` builds the shell commands that those two print for k3s, RKE2, Rancher, kubeadm and plain etcd.
Nothing here runs them.
"""
