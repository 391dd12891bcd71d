"""Containers that act as machines: systemd is their first process."""

import json
from concurrent.futures import ThreadPoolExecutor

from tests.support import wait_until

# Enough for a kubelet. --privileged would also hand over the machine's devices and kernel settings.
RIGHTS = (
    *(f"--cap-add={name}" for name in ("SYS_ADMIN", "NET_ADMIN", "SYS_PTRACE", "DAC_READ_SEARCH")),
    *("--security-opt=seccomp=unconfined", "--security-opt=apparmor=unconfined", "--cgroupns=private"),
)


class Container:
    """A container in which the tests run commands as root."""

    def __init__(self, docker, name):
        self.docker, self.name, self.container = docker, name, f"{docker.prefix}-{name}"

    def remove(self):
        """Destroy it with its disk."""
        self.docker("rm", "--force", "--volumes", self.container)

    def _exec(self, script):
        return ("exec", "--interactive", "--workdir=/root", self.container, "bash", "-euc", script)

    def run(self, script, **options):
        return self.docker.run(*self._exec(script), check=False, **options)

    def sh(self, script, **options):
        """The output of a script that must succeed."""
        return self.docker(*self._exec(script), **options)

    def write(self, path, text):
        self.sh(f"install -D -m 600 /dev/stdin {path}", input=text)

    def copy_in(self, source, path):
        self.docker("cp", source, f"{self.container}:{path}")


class Host(Container):
    """A container that runs systemd."""

    def __init__(self, docker, image, name, *options):
        super().__init__(docker, name)
        names = (f"--name={self.container}", f"--hostname={name}")
        docker("create", *names, *RIGHTS, "--volume=/var", "--tmpfs=/run:exec", *options, image)

    def start(self):
        self.docker("start", self.container)

        def booted():
            state = json.loads(self.docker("inspect", "--format={{json .State}}", self.container))
            assert state["Running"], self.docker.run("logs", self.container).stderr
            return self.run("systemctl is-active multi-user.target").returncode == 0

        wait_until(booted, f"systemd on {self.name}", timeout=90, interval=0.3)
        return self

    def power_off(self):
        self.docker("kill", self.container)


def on_each(hosts, action):
    """Call `action` with every host at once, and return the results."""
    with ThreadPoolExecutor(len(hosts)) as pool:
        return list(pool.map(action, hosts))
