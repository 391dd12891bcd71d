"""Describes what is wrong with a datastore that is one file, for the status and `check`."""

from coordinator.backup.members.problems import MemberProblem
from coordinator.backup.members.roster import Roster
from coordinator.config.settings import Settings
from coordinator.datastores.etcd.members import Membership


def database_problem(settings: Settings, roster: Roster) -> MemberProblem | None:
    """Report a SQLite database that cannot be read, or is not the one that the API server serves."""
    if error := roster.error:
        return MemberProblem(error.cause, error.remedy or "check that file and its disk")
    if roster.uids_differ and isinstance(roster.membership, Membership):
        return MemberProblem(
            f"the SQLite database {settings.sqlite_file} is not this cluster's: the UID of kube-system is "
            f"{roster.membership.uid or 'absent'} in it, and {roster.facts.uid} in the API server",
            "set sqlite-file or etcd-endpoints to the datastore that k3s uses, or correct kubeconfig",
        )
    if roster.behind:
        stored, served = roster.behind
        return MemberProblem(
            f"the SQLite database {settings.sqlite_file} is not the one that k3s uses: it ends at revision "
            f"{stored}, and the API server has reached {served}",
            "set sqlite-file to the file that k3s uses, or remove that setting, and restart the coordinator",
        )
    return None
