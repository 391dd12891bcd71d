"""A fake kubeadm host whose stand-in kubelet runs real etcd from the static pod manifests.

As with the real one, containers outlive the kubelet, one that ends is started again, and one whose manifest
is gone is stopped. The API server is a small program that is ready when its own etcd has quorum.
"""

import os
import shlex
import subprocess
import sys
import threading
from dataclasses import dataclass

import yaml

from coordinator.rig import binaries, process
from tests.support.recovery import FakeHost

_API_SERVER = """
import http.client, http.server, signal, ssl, sys
flags = dict(word[2:].split("=", 1) for word in sys.argv[1:])
if "ignore-sigterm" in flags:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
etcd = ssl.create_default_context(cafile=flags["etcd-cafile"])
etcd.load_cert_chain(flags["etcd-certfile"], flags["etcd-keyfile"])

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        try:
            member = http.client.HTTPSConnection(flags["advertise-address"], 2379, timeout=3, context=etcd)
            member.request("GET", "/health")
            ready = b'"true"' in member.getresponse().read() and "never-ready" not in flags
        except OSError:
            ready = False
        self.send_response(200 if ready else 500)
        self.end_headers()
        self.wfile.write(b"ok" if self.path.startswith("/readyz") else b"{}")

class Server(http.server.ThreadingHTTPServer):
    server_bind = http.server.socketserver.TCPServer.server_bind  # With no DNS look-up.

tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=flags["client-ca-file"])
tls.verify_mode = ssl.CERT_REQUIRED
tls.load_cert_chain(flags["tls-cert-file"], flags["tls-private-key-file"])
server = Server((flags["advertise-address"], 6443), Handler)
server.socket = tls.wrap_socket(server.socket, server_side=True)
server.serve_forever()
"""
_QUICK = """
from coordinator.recover import waits
from coordinator.recover.kubeadm import control_plane, procedure
import socket
socket.gethostname = lambda: {node!r}
procedure.BRIEF_WAIT_SECONDS, waits.HOST_SECONDS = 0, 90
control_plane._QUIET_SECONDS, control_plane._GRACE_SECONDS = 0, 1
"""


@dataclass
class _Container:
    child: subprocess.Popen
    manifest: bytes | None
    data: int | None  # The inode of etcd's `member` when it started.


class KubeadmHost(FakeHost):
    """A host with the kubelet installed and not started. `violations` lists the rules that were broken."""

    def __init__(self, directory, node, address, settings=None):
        assert address.startswith("127.")
        super().__init__(directory, node, address, settings)
        self.patch = _QUICK.format(node=node)
        self.path("/usr/bin").mkdir(parents=True)
        self.path("/usr/bin/kubelet").symlink_to(self.program("kubelet", "echo Kubernetes v1.34.3"))
        running, busy = (shlex.quote(str(directory / name)) for name in ("running", "busy"))
        stop = f"rm -f {running}; while [ -e {busy} ]; do sleep 0.02; done"
        self.unit("kubelet", start=f": > {running}", stop=stop)
        self.containers, self.violations = {}, set()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def systemctl(self, *arguments):
        subprocess.run([self.bin / "systemctl", *arguments], check=True)

    def pids(self):
        return {name: container.child.pid for name, container in dict(self.containers).items()}

    def files(self):
        """Return the host's tree without what changes by itself: its processes and etcd's data."""
        found = self.tree(leftovers=False)
        return {
            path: e for path, e in found.items() if not path.startswith(("/proc", "/var/lib/etcd/member/"))
        }

    def close(self):
        self._closed.set()
        self._thread.join()
        for container in self.containers.values():
            container.child.kill()
            container.child.wait()
        self.containers.clear()

    def _run(self):
        while not self._closed.wait(0.05):
            self._reap()
            (self.directory / "busy").touch()
            try:
                if (self.directory / "running").exists():
                    self._reconcile()
            finally:
                (self.directory / "busy").unlink()

    def _data(self):
        try:
            return self.path("/var/lib/etcd/member").stat().st_ino
        except FileNotFoundError:
            return None

    def _reap(self):
        data = self._data()
        for name, container in list(self.containers.items()):
            pid = container.child.pid
            # The entry goes before the process id is freed, so that no other process can be taken for this.
            if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                self.path(f"/proc/{pid}/cmdline").unlink()
                self.path(f"/proc/{pid}").rmdir()
                self.containers.pop(name).child.wait()
            elif container.data not in (None, data):
                self.violations.add(f"etcd's data was moved while {name} ran")

    def _reconcile(self):
        try:
            manifests = {
                p.stem: p.read_bytes() for p in self.path("/etc/kubernetes/manifests").glob("[!.]*.yaml")
            }
        except FileNotFoundError:
            return  # Operators stop static pods by moving manifests away. The next pass sees what is left.
        for name, container in self.containers.items():
            if container.manifest not in (None, manifests.get(name)):
                container.manifest = None
                os.kill(container.child.pid, 15)
        for name in manifests.keys() - self.containers.keys():
            self._start(name, manifests[name])

    def _start(self, name, manifest):
        command, data = yaml.safe_load(manifest)["spec"]["containers"][0]["command"], self._data()
        # The fake hosts share the machine's 127.0.0.1, so none listens there.
        flags = [
            word.replace("=/", f"={self.root}/").replace("=https://127.0.0.1:2379,", "=")
            for word in command[1:]
            if not word.startswith("--listen-metrics-urls")
        ]
        program = {
            "etcd": [str(binaries.find("etcd")), *flags, "--heartbeat-interval=50", "--election-timeout=500"],
            "kube-apiserver": [sys.executable, "-IS", "-c", _API_SERVER, *flags],
        }.get(name, ["sleep", "3600"])
        with (self.directory / f"{name}.log").open("ab") as log:
            child = subprocess.Popen(
                process.tethered(program), env=process.child_environment({}), stdout=log, stderr=log
            )
        self.path(f"/proc/{child.pid}").mkdir(parents=True)
        self.path(f"/proc/{child.pid}/cmdline").write_text("\0".join(command) + "\0")
        self.containers[name] = _Container(child, manifest, data)
