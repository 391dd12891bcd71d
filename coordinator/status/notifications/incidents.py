"""Decides whether what the instances observe is news, and words the message. Nothing here does I/O."""

import re
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime

from coordinator.config.repositories import where
from coordinator.core.times import format_time
from coordinator.status.models import Protection
from coordinator.status.notifications.failures import DEFRAG, DRILL, GATE
from coordinator.status.notifications.models import Announced, Failure, Message, Observation

# From the best to the worst.
_VERDICTS: dict[Protection, str] = {
    "protected": "protected",
    "at-risk": "at risk",
    "unknown": "of unknown protection",
    "unprotected": "unprotected",
}
_ACTIVITIES = {DRILL: "a drill", GATE: "an upgrade gate", DEFRAG: "a defrag"}
_MAX_CAUSES = 4
_MAX_LINE = 700
_REQUEST = re.compile(r"\w+ of (\w+://[^/\s]*)\S*")  # Like "PutObject of s3://bucket/key".
# What chat services would take for a call to a person or a channel.
_MENTION = re.compile(r"(<(?=[!@#])|(?<!\w)@(?=\w))")


def decide(
    told: Announced,
    observations: Mapping[str, Observation],
    silent: Collection[str],
    *,
    cluster: str,
    sender: str,
    now: datetime,
) -> tuple[Announced, Message | None]:
    """Return what counts as announced from now on, and the message to send, if there is news.

    `observations` are by node. `silent` are the peers that gave none: a failure that only they have reported
    stays open, and keeps the verdict from improving.
    """
    seen = list(observations.values())
    topics = {topic: nodes for topic, nodes in told.topics.items() if set(nodes) <= set(silent)}
    verdicts = [one.verdict for one in seen] + [told.verdict] * bool(topics)
    verdict = max(verdicts, key=list(_VERDICTS).index)
    for topic in {topic for one in seen for topic in one.topics}:
        topics[topic] = sorted(node for node, one in observations.items() if topic in one.topics)
    new = topics.keys() - told.topics.keys() - set(told.expected)
    # Healing is told once no save or drill fails. Any round ends a gate's failure, which proves nothing.
    healed = set() if topics.keys() - {GATE, DEFRAG} else told.topics.keys() - topics.keys() - {GATE}
    # The status may show the harm of a failure only after that failure was told.
    follows = (told.verdict, verdict) == ("protected", "at-risk") and all(
        one.explained for one in seen if one.verdict != "protected"
    )
    verdict_changed = verdict != told.verdict and not follows
    is_news = bool(new or verdict_changed or healed)
    expected = {topic for one in seen for topic in one.expected}
    if not is_news:  # Only what was told, and still holds, explains a later failure.
        expected &= set(told.expected)
    announced = told.model_copy(update={"verdict": verdict, "topics": topics, "expected": sorted(expected)})
    if announced != told:
        announced.sequence, announced.sender = told.sequence + 1, sender
    if not is_news:
        return announced, None

    state = f"{'' if verdict != told.verdict else 'still '}{_VERDICTS[verdict]}"
    if new:
        title = f"{cluster}: {_activities(new)} failed, and the cluster is {state}"
    elif verdict == "protected" and verdict != told.verdict:
        title = f"{cluster} is protected again"
    elif healed:
        title = f"{cluster}: {_activities(healed)} no longer fails, and the cluster is {state}"
    else:
        title = f"{cluster} is {state}"
    lines = _causes(seen)
    if not lines:
        lines = ["A node that reported a failure does not answer." if topics else "No problem is left."]
    was = f" (was {told.verdict})" if verdict != told.verdict else ""
    lines.append(f"Cluster {cluster}, verdict {verdict}{was}, at {format_time(now)}, from node {sender}.")
    message = Message(kind="warning", title=_as_text(title), body="\n".join(map(_as_text, lines)))
    if new or verdict == "unprotected":
        message.kind = "failure"
    elif verdict == "protected" and not topics:
        message.kind = "success"
    return announced, message


def trial_message(cluster: str, sender: str) -> Message:
    """Return the message of `check --notify`."""
    body = f"This is a test from 'coordinator check --notify' on node {sender}, for cluster {cluster}."
    return Message(kind="info", title=_as_text(f"{cluster}: test notification"), body=_as_text(body))


def _activities(topics: Iterable[str]) -> str:
    return " and ".join(sorted({_ACTIVITIES.get(topic, "a backup") for topic in topics}))


def _causes(seen: Iterable[Observation]) -> list[str]:
    """Return the lines that give each cause once, with its remedy. Failures come first."""
    failures = [failure for one in seen for failure in one.failures]
    remedies = {_text_of(group): group[0].remedy for group in _grouped(failures)}
    for problem in (problem for one in seen for problem in one.problems):
        if not any(_repeats(problem.text, failure) for failure in failures):
            remedies.setdefault(problem.text, problem.remedy)
    lines = []
    for text, remedy in list(remedies.items())[:_MAX_CAUSES]:
        lines += [f"Cause: {text}", f"Remedy: {remedy}"] if remedy else [f"Cause: {text}"]
    if len(remedies) > _MAX_CAUSES:
        lines.append("There are more. 'coordinator status' shows them.")
    return lines


def _grouped(failures: Iterable[Failure]) -> list[list[Failure]]:
    """Put the saves of several members that failed in the same way into one group, sorted by node."""
    groups: list[list[Failure]] = []
    for failure in failures:
        if group := next((group for group in groups if _same_failed_save(group[0], failure)), None):
            group.append(failure)
        else:
            groups.append([failure])
    return [sorted(group, key=lambda failure: failure.node) for group in groups]


def _same_failed_save(one: Failure, other: Failure) -> bool:
    are_saves = all(each.text.startswith(f"The save of {each.node} ") for each in (one, other))
    short, long = sorted((_gist(each.cause, each.node) for each in (one, other)), key=len)
    return are_saves and one.topic == other.topic and long.startswith(short)  # A long cause is cut short.


def _text_of(group: list[Failure]) -> str:
    *others, last = dict.fromkeys(failure.node for failure in group)
    if not others:
        return group[0].text
    rest = group[0].text.removeprefix(f"The save of {group[0].node} ")
    return f"The saves of {', '.join(others)} and {last} {rest}"


def _repeats(problem: str, failure: Failure) -> bool:
    """Whether a problem in the status only gives the error of this failure again."""
    if not failure.cause:
        return False
    is_of_its_store = failure.source == "save" and f" {where(failure.store)} " in problem
    return failure.cause in problem or (is_of_its_store and _gist(failure.cause) in _gist(problem))


def _gist(error: str, node: str = "") -> str:
    """Return an error without the request and the snapshot's name, which differ within one outage."""
    error = _REQUEST.sub(r"\1", error)
    return re.sub(rf"-{re.escape(node)}-\d+", "", error) if node else error


def _as_text(line: str) -> str:
    """Keep a name or a server's words from starting a line, or from calling everyone in a channel."""
    line = "".join(character if character.isprintable() else " " for character in line[:_MAX_LINE])
    return _MENTION.sub("\\1\N{ZERO WIDTH SPACE}", line)
