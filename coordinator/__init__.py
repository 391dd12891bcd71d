"""The etcd snapshot coordinator. docs/architecture.md has a map of the packages."""

from coordinator import old_names

old_names.install()
