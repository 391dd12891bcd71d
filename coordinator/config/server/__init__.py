"""Reads the configuration of the k3s or RKE2 server on this host, so that users need not repeat it.

Start with `settings`, which translates the server's configuration into this program's settings. It uses
`discovery` to find the server, `config_yaml` for its files and flags, `unit` for its systemd or OpenRC
service, and `s3` for its S3 Secret and variables. `fallbacks` replaces the values that cannot be used.
"""
