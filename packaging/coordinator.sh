#!/bin/sh
# Starts the coordinator with the bundle's own Python. It works from any directory, and through a link.
set -eu
bundle=$(dirname "$(dirname "$(readlink -f "$0")")")

# The host's own etcd programs come first.
PATH=${PATH:-/usr/local/bin:/usr/bin:/bin}
for programs in "$bundle"/etcd/*; do PATH=$PATH:$programs; done

# Trust the host's certificate authorities, wherever its distribution keeps them, or else Mozilla's.
if [ -z "${SSL_CERT_FILE:-}" ]; then
    for SSL_CERT_FILE in /etc/ssl/certs/ca-certificates.crt /etc/pki/tls/certs/ca-bundle.crt \
        /etc/ssl/ca-bundle.pem /etc/ssl/cert.pem "$bundle/python/ssl/cacert.pem"; do
        if [ -s "$SSL_CERT_FILE" ]; then break; fi
    done
fi

# Settings that are meant for another Python would reach this one's child processes.
unset PYTHONHOME PYTHONPATH
export PATH SSL_CERT_FILE PYTHONNOUSERSITE=1
exec "$bundle/python/bin/python3" -I "$bundle/python/bin/coordinator" "$@"
