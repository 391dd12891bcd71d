"""Checks the destinations against the other settings, and completes them from their config Secrets.

A fault in the user's own settings is an error. A fault that comes from a Secret, the environment or the k3s
or RKE2 server stops only the one store.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from pydantic import ValidationError

from coordinator.config.destinations import NO_ENCRYPTION, Destination, key_of
from coordinator.config.directory import unlisted_beside
from coordinator.config.fields import Fields
from coordinator.config.layers import Layer
from coordinator.config.model import validation_messages
from coordinator.config.places import directory_place, overlap, place_of
from coordinator.config.problems import SettingProblem
from coordinator.config.s3_fields import S3Fields
from coordinator.core.errors import UsageError, WarningText
from coordinator.core.names import METADATA_DIRECTORY


def check_directories(destinations: Iterable[Destination], snapshots: Path, state: Path) -> None:
    """Raise `UsageError` if a destination overlaps one of the node's own directories."""
    ours = {
        "etcd-snapshot-dir": snapshots,
        f"the {METADATA_DIRECTORY} beside etcd-snapshot-dir": snapshots.parent / METADATA_DIRECTORY,
        f"{unlisted_beside(snapshots)}, which is for local copies of SQLite": unlisted_beside(snapshots),
        "state-dir": state,
    }
    for destination in destinations:
        for name, path in ours.items():
            if fault := overlap(place_of(destination), directory_place(path), name):
                raise UsageError(f"destinations[{destination.name}].url: {fault.cause}", fault.remedy)


def check_s3_place(settings: Fields, given: Layer, own: Layer) -> tuple[SettingProblem, ...]:
    """Raise `UsageError` if the `s3` store overlaps a destination, and the user's own settings place it.

    If the server's settings or a Secret do, return a problem that stops `s3`, whose retention would otherwise
    delete the destination's copies.
    """
    for destination in settings.destinations:
        if destination.etcd_s3_config_secret:
            continue  # `completed` checks it, once its server is known.
        name = f"destinations[{destination.name}].url"
        if fault := overlap(place_of(destination), place_of(settings), "the s3 store"):
            if "etcd-s3-bucket" in own:
                raise UsageError(f"{given['destinations'].origin}: {name}: {fault.cause}", fault.remedy)
            origin, effect = given["etcd-s3-bucket"].origin, "nothing is sent to S3 or read from it"
            return (
                SettingProblem(
                    "etcd-s3-bucket", origin, f"{name}: {fault.cause}", effect, fault.remedy, "s3"
                ),
            )
    return ()


def warnings(settings: Fields) -> list[WarningText]:
    """Return the warnings about destinations that get less protection than the user may expect."""
    plain = [
        WarningText(
            f"destinations[{one.name}].encrypt-to is an empty list, so its copies are not encrypted",
            f"if that is meant, write {NO_ENCRYPTION}",
        )
        for one in settings.destinations
        if one.encrypt_to == () and settings.encrypt_to
    ]
    return plain + idle_journals(settings)


def idle_journals(settings: Fields) -> list[WarningText]:
    """Return a warning for each destination that asks for the journal while none is recorded."""
    return [
        WarningText(
            f"destinations[{one.name}].journal is true, but the journal is off",
            "set journal: true at the top level too",
        )
        for one in settings.destinations
        if one.journal and not settings.journal
    ]


def with_secret(destination: Destination, values: Mapping[str, str]) -> Destination:
    """Fill in the keys that a destination lacks from its config Secret, or raise `UsageError`.

    The URL alone gives the bucket and folder. A session token goes only with the Secret's own keys.
    """
    own = {key.removesuffix("-file") for key in destination.given_keys}
    if own & {"access-key", "secret-key"}:
        own.add("session-token")
    origin = f"Secret kube-system/{destination.etcd_s3_config_secret}"
    wanted = {key: value for key, value in values.items() if key_of(key.replace("-", "_")) not in own}
    try:
        fields = S3Fields.model_validate(wanted)
        result = destination.completed({name: getattr(fields, name) for name in fields.model_fields_set})
        result.check_s3_combinations()
        result.check_key_pair()
    except ValidationError as invalid:
        raise UsageError(": ".join((origin, *validation_messages(invalid)[0])), "correct it") from None
    except UsageError as error:
        raise UsageError(f"{origin}: {error.cause}", error.remedy) from None
    return result


def completed(
    destinations: Sequence[Destination],
    secrets: Mapping[str, Mapping[str, str]],
    s3: S3Fields | None,
    environment: Mapping[str, str],
) -> tuple[Destination, ...]:
    """Return the destinations with the values from their Secrets, and mark those that must not be used.

    `secrets` holds the Secrets that could be read, by name. `s3` has the settings of the `s3` store, if any.
    """
    others: dict[str, S3Fields] = {"the s3 store": s3} if s3 else {}
    others |= {f"destination {one.name}": one for one in destinations if not one.etcd_s3_config_secret}

    def complete(destination: Destination) -> Destination:
        try:
            if name := destination.etcd_s3_config_secret:
                if name not in secrets:
                    raise UsageError(
                        f"its settings are in Secret kube-system/{name}, which could not be read",
                        "give its endpoint and keys in place of config-secret",
                    )
                destination = with_secret(destination, secrets[name])
                _check_place(destination, others)
                others[f"destination {destination.name}"] = destination
            if s3 and destination.scheme == "s3" and environment.get("AWS_ACCESS_KEY_ID"):
                _check_variables_are_not_borrowed(destination, s3)
        except UsageError as error:
            return destination.completed({}, WarningText(error.cause, error.remedy))
        return destination

    return tuple(complete(one.as_written) for one in destinations)


def _check_place(destination: Destination, others: Mapping[str, S3Fields]) -> None:
    for name, other in others.items():
        if fault := overlap(place_of(destination), place_of(other), name):
            raise UsageError(f"destinations[{destination.name}].url: {fault.cause}", fault.remedy)


def _check_variables_are_not_borrowed(destination: Destination, s3: S3Fields) -> None:
    """Raise `UsageError` if the keys in AWS's variables, which `s3` uses, would go to another server too."""
    has_keys = any(store.etcd_s3_access_key or store.etcd_s3_access_key_file for store in (destination, s3))
    if not has_keys and place_of(destination).server != place_of(s3).server:
        raise UsageError(
            f"destinations[{destination.name}] has no keys, and those in AWS_ACCESS_KEY_ID belong to the s3 "
            "store, which is on another server",
            "give it access-key-file and secret-key-file",
        )
