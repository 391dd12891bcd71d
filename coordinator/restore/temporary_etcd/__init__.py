"""A temporary etcd that can reach neither live data nor the network."""
