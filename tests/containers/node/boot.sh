#!/bin/sh
# Prepares a container to be a host, and becomes systemd. The machine's kernel settings stay read-only.
set -eu
mount --make-rshared /

# These show only the container's own control groups and its own network.
for mounted in $(findmnt --list --noheadings --output TARGET --submounts /sys/fs/cgroup); do
    mount -o remount,bind,rw "$mounted"
done
mount --bind /proc/sys/net /proc/sys/net
mount -o remount,bind,rw /proc/sys/net

# The kubelet insists on these values, which belong to the whole machine. It is shown plain files.
mkdir /run/settings
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp -p /run/settings)
    echo "${setting#*=}" > "$file"
    mount --bind "$file" "/proc/sys/${setting%=*}"
done
ln -s /dev/null /dev/kmsg

exec /lib/systemd/systemd --unit=multi-user.target
