"""Builds the project's two images, offline, and the test hosts' images."""

import shutil
from functools import cached_property
from pathlib import Path

from coordinator.rig import binaries, etcd_builds
from tests.containers import ingredients
from tests.released.versions import ROOT, released
from tests.rig.test_compose import SERVICES

CLUSTER_ETCD = "3.6"  # What kubeadm 1.34 installs.


def copy_programs(names, directory):
    directory.mkdir(exist_ok=True)
    for name in names:
        shutil.copy(binaries.find(name), directory)


class Images:
    """Each property is an image's name. The image is built when it is first asked for."""

    def __init__(self, docker, directory):
        self.docker, self.directory = docker, directory

    def _name(self, name):
        return f"{self.docker.prefix}-{name}"

    def _build(self, name, context, *options):
        base = f"--build-arg=BASE_IMAGE={self.base}"
        self.docker("build", "--network=none", base, "--tag", self._name(name), *options, context)
        return self._name(name)

    @cached_property
    def base(self):
        self.docker("import", ingredients.root_file_systems() / "base.tar", self._name("base"))
        return self._name("base")

    @cached_property
    def clone(self):
        """A copy of the repository, with docker/offline filled."""
        clone = self.directory / "clone"
        shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".venv", ".git", ".*_cache", "offline"))
        offline = clone / "docker" / "offline"
        shutil.copytree(ingredients.wheels(), offline / "wheels")
        for minor in etcd_builds.VERSIONS:
            shutil.copytree(etcd_builds.built(minor), offline / "etcd" / minor, symlinks=True)
        copy_programs(binaries.PROGRAMS, offline / "rig")
        return clone

    def _of_service(self, service):
        build = SERVICES[service]["build"]
        context = self.clone / build["context"]
        return self._build(service, context, "--file", context / build["dockerfile"])

    @cached_property
    def coordinator(self):
        return self._of_service("coordinator")

    @cached_property
    def rig(self):
        return self._of_service("test")

    @cached_property
    def hosts(self):
        """The images of node/Dockerfile, by the name of their stage."""
        context = shutil.copytree(Path(__file__).with_name("node"), self.directory / "node")
        shutil.copy(ingredients.root_file_systems() / "node.tar", context)
        copy_programs(("kubeadm", "kubelet", "kubectl"), context / "host")
        copy_programs(("kubectl", "minio"), context / "workstation")
        control_plane = context / "control-plane"
        copy_programs(("kube-apiserver", "kube-controller-manager", "kube-scheduler"), control_plane)
        shutil.copy(etcd_builds.built(CLUSTER_ETCD) / "etcd", control_plane)
        shutil.copytree(released().root / "coordinator", context / "released")
        coordinator = f"--build-arg=COORDINATOR_IMAGE={self.coordinator}"
        stages = ("node", "pause", "control-plane", "released", "workstation")
        return {stage: self._build(stage, context, coordinator, "--target", stage) for stage in stages}
