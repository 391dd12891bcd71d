"""Recovers the control-plane hosts of a kubeadm cluster whose etcd runs as a static pod.

`host_files` reads the host and its kit, and `changes` decides from them which files the host needs, with the
help of `pods`, `addresses`, `renewal` and `encryption`. `inspection` checks the host. `procedure` has the
steps, which stop the control plane through `control_plane`, and watch etcd through `peer_port`.
`instructions` has the text for the operator.
"""
