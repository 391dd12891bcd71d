"""A Docker engine for the tests: the one that the caller names, or a private one."""

import contextlib
import json
import os
import secrets
import shutil
import signal
from pathlib import Path

from coordinator.rig import binaries, process
from coordinator.rig.process import RigError, Server


class Docker:
    """A client. It reads none of the user's Docker settings. The names that it gives start with `prefix`."""

    def __init__(self, host, program, directory):
        self.program = program
        self.prefix = f"esc-test-{secrets.token_hex(4)}"
        plugins = directory / "cli-plugins"
        plugins.mkdir(parents=True)
        (plugins / "docker-compose").symlink_to(binaries.find("docker-compose"))
        self.env = {"DOCKER_HOST": host, "DOCKER_CONFIG": str(directory), "DOCKER_BUILDKIT": "1"}

    def run(self, *args, env=None, timeout=600, **options):
        return process.run([self.program, *args], env=self.env | (env or {}), timeout=timeout, **options)

    def __call__(self, *args, **options):
        """The output of a command that must succeed."""
        done = self.run(*args, check=False, **options)
        if done.returncode:
            command = " ".join(map(str, args))[:300]
            raise RigError(
                f"docker {command} exited with {done.returncode}:\n{(done.stdout + done.stderr)[-6000:]}"
            )
        return done.stdout.strip()

    def remove_all(self):
        """Remove what this client made, and nothing else."""
        for listing, removal in (
            (("ps", "--all", "--format={{.Names}}"), ("rm", "--force", "--volumes")),
            (("volume", "ls", "--format={{.Name}}"), ("volume", "rm")),
            (("network", "ls", "--format={{.Name}}"), ("network", "rm")),
            (("images", "--format={{.Repository}}:{{.Tag}}"), ("rmi", "--force")),
        ):
            if names := [name for name in self(*listing).split() if name.startswith(self.prefix)]:
                self(*removal, *names)


class PrivateEngine(Server):
    """dockerd in network, mount and process namespaces of its own.

    Its bridges, firewall rules and mounts exist only in there, and end with it. There is no route out.
    """

    def __init__(self, programs, directory):
        super().__init__("dockerd", directory / "dockerd.log")
        self.directory = directory
        self.client = programs / "bin" / "docker"
        self.host = f"unix://{directory}/docker.sock"
        self.cgroup = f"esc-test-{secrets.token_hex(4)}"
        self.env["PATH"] = f"{programs}/bin:{programs}/sbin:/usr/sbin:/sbin:{os.environ['PATH']}"

    def command(self):
        if os.geteuid() != 0:
            raise RigError("a private engine needs root; use sudo, or name an engine with ENGINE=unix://PATH")
        settings = {
            "hosts": [self.host],
            "data-root": str(self.directory / "data"),
            "deprecated-key-path": str(self.directory / "key.json"),
            "containerd": "/run/containerd/containerd.sock",
            "cgroup-parent": self.cgroup,  # Relative, so that the limits on this process apply to containers.
            "exec-opts": ["native.cgroupdriver=cgroupfs"],
            "storage-driver": "overlay2",
            "shutdown-timeout": 1,
        }
        (self.directory / "daemon.json").write_text(json.dumps(settings))
        namespaces = ("--net", "--mount", "--pid", "--ipc", "--uts", "--mount-proc", "--kill-child")
        return ["unshare", *namespaces, "sh", Path(__file__).with_name("engine.sh"), self.directory]

    def ready(self):
        return process.run([self.client, "--host", self.host, "info"], check=False).returncode == 0

    def close(self):
        # The kernel ends all of a process namespace with its first process, and unshare waits for that.
        if self.running:
            for child in Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text().split():
                os.kill(int(child), signal.SIGKILL)
        self.wait()
        process.wait_until(self._remove_cgroups, "the engine's cgroups to empty")
        shutil.rmtree(self.directory / "data", ignore_errors=True)

    def cgroups(self):
        """The engine's control groups, the deepest first."""
        found = os.walk("/sys/fs/cgroup", topdown=False)
        return [Path(path) for path, _, _ in found if self.cgroup in Path(path).parts]

    def _remove_cgroups(self):
        for path in self.cgroups():
            with contextlib.suppress(OSError):
                path.rmdir()
        return not self.cgroups()
