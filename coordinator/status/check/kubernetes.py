"""Checks the connection to the Kubernetes API server, and each permission that the service needs there."""

import asyncio
import contextlib

from coordinator.catalog.kube_client import has_definition
from coordinator.config.settings import Configuration, Settings
from coordinator.core.errors import CoordinatorError
from coordinator.datastores.kinds import TRAITS
from coordinator.kube.api import KubeApi, open_api
from coordinator.kube.permissions import LIST_NODES, Permission, is_allowed, permissions, secret_permissions
from coordinator.kube.server_settings import read_s3_secret, s3_ca_configmap
from coordinator.status.check.findings import Finding, FindingStatus, Subject

KUBERNETES = Subject("kubernetes")


async def connect_to_kubernetes(
    configuration: Configuration, stack: contextlib.AsyncExitStack
) -> tuple[KubeApi | None, list[Finding]]:
    """Return a client for the API server, or None and the finding that says why there is none."""
    if not uses_kubernetes(configuration):
        return None, [without_credentials(configuration.settings)]
    try:
        return await stack.enter_async_context(open_api(configuration.settings.kubeconfig)), []
    except CoordinatorError as error:
        return None, [KUBERNETES.error("connection", error, "check kubeconfig")]


async def check_kubernetes(configuration: Configuration, api: KubeApi) -> list[Finding]:
    """Check the connection, then each permission that these settings need, then each S3 config Secret."""
    settings = configuration.settings
    secret = settings.etcd_s3_config_secret if settings.uses_s3_secret else ""
    try:
        defined = await has_definition(api)
        ca = await s3_ca_configmap(api, secret) if secret else ""
        # What it takes to read each Secret, by its name.
        secrets = {secret: secret_permissions(secret, ca)} if secret else {}
        for name in settings.destination_secrets:
            secrets[name] = secret_permissions(name, await s3_ca_configmap(api, name))
    except CoordinatorError as error:
        return [KUBERNETES.error("connection", error, "check the API server and kubeconfig")]
    if settings.has_catalog and not (traits := TRAITS[settings.datastore]).known_to_k3s:
        needed = permissions(settings.distribution, with_records=False)
        state = f"copies of {traits.title} get no records"
    elif settings.has_catalog:
        needed = permissions(
            settings.distribution, crd_missing=not defined, s3_secret=secret, s3_ca_configmap=ca
        )
        state = (
            "the CRD is installed" if defined else "the CRD is missing, and is installed when first needed"
        )
    else:
        needed = [LIST_NODES] if configuration.cluster else []
        state = "catalog is off, so only settings are read"
    needed += [one for name, to_read in secrets.items() if _is_needed(settings, name) for one in to_read]
    wanted = list(dict.fromkeys([*needed, *(one for to_read in secrets.values() for one in to_read)]))

    async def check(permission: Permission) -> Finding:
        name = str(permission)
        try:
            if await is_allowed(api, permission):
                return KUBERNETES.ok(name, "allowed")
        except CoordinatorError as error:
            return KUBERNETES.error(name, error, "check the API server")
        role = f"a Role in {permission.namespace}" if permission.namespace else "a ClusterRole"
        detail = f"denied, and needed to {permission.purpose}"
        report = KUBERNETES.failed if permission in needed else KUBERNETES.warning
        return report(name, detail, f"grant it in {role} that is bound to these credentials")

    found = dict(zip(wanted, await asyncio.gather(*map(check, wanted)), strict=True))
    findings = [KUBERNETES.ok("connection", f"the API server answers; {state}"), *found.values()]
    # The S3 checks cannot show this: they go by the Secret as it was last seen.
    for name, to_read in secrets.items():
        if all(found[permission].status == "ok" for permission in to_read):
            try:
                await read_s3_secret(api, name)
            except CoordinatorError as error:
                setting = "etcd-s3-config-secret" if name == secret else f"config-secret {name}"
                status: FindingStatus = "failed" if _is_needed(settings, name) else "warning"
                findings.append(KUBERNETES.error(setting, error, "correct the Secret", status))
    return findings


def _is_needed(settings: Settings, secret: str) -> bool:
    """Tell whether a required store has its settings in this Secret."""
    required = (one.etcd_s3_config_secret for one in settings.destinations if one.required)
    return secret in (settings.etcd_s3_config_secret, *required)


def uses_kubernetes(configuration: Configuration) -> bool:
    """Tell whether the API server is needed, for the catalog or to read the cluster's settings."""
    settings = configuration.settings
    return settings.has_catalog or (
        settings.has_credentials
        and bool(configuration.cluster or settings.uses_s3_secret or settings.destination_secrets)
    )


def without_credentials(settings: Settings) -> Finding:
    """Return the finding for a setup that does not use the API server."""
    if settings.catalog == "off":
        return KUBERNETES.skipped("connection", "catalog is off")
    report = KUBERNETES.failed if settings.catalog == "on" else KUBERNETES.warning
    lacking = "records" if TRAITS[settings.datastore].known_to_k3s else "versions, and failures no Events"
    detail = f"there are no credentials, so copies get no {lacking}"
    return report("connection", detail, "set kubeconfig, or set catalog to off")
