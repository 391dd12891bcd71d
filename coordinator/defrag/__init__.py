"""Defragments etcd, one member at a time. Start at `service.py`."""
