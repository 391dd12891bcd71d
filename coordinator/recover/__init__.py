"""Tells the user how to bring a whole cluster back up from what `restore` or `rescue` has written.

`next_steps.py` chooses the procedure that fits this host, and `steps.py` builds its shell commands for k3s,
RKE2, Rancher, kubeadm or plain etcd. Nothing here runs them.
"""
