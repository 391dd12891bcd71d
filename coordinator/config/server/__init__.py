"""Reads the configuration of the k3s or RKE2 server on this host."""
