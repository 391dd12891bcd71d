#!/bin/sh
# DIRECTORY: the first process in the private engine's namespaces.
set -eu
ip link set lo up
mount -t tmpfs tmpfs /run

# Only /proc/sys/net belongs to the namespace. The other kernel settings are the machine's.
for settings in /proc/sys/*; do
    [ "$settings" = /proc/sys/net ] || mount --bind -o ro "$settings" "$settings"
done
# dockerd would load kernel modules.
mkdir /run/bin
ln -s /bin/false /run/bin/modprobe
export PATH="/run/bin:$PATH"

cat > /run/containerd.toml <<END
version = 2
root = "$1/data/containerd-root"
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
END
containerd --config /run/containerd.toml &
exec tini-static -- dockerd --config-file "$1/daemon.json"
