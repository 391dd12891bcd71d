"""Reads how k3s, RKE2 or kubeadm is installed on this host, for the steps that follow a restore.

It changes nothing on the host. All of it is in `installation.py`.
"""
