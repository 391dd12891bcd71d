"""The routes of the HTTP API, each declared once.

The server builds its router and parses requests from `ROUTES`, access control asks it who may call what, the
client calls through it, and the OpenAPI document is generated from it. To add a route, add it to `ROUTES`
and write its handler in `handlers.py`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, Literal
from urllib.parse import quote

from pydantic import BaseModel, Field, ValidationError, field_validator

from coordinator.api.page_query import PageQuery
from coordinator.backup.models import Round, SaveRequest
from coordinator.core.errors import UsageError
from coordinator.datastores.etcd.members import HashQuery, MemberHash, MemberSpace, MemberState
from coordinator.defrag.models import Defrag, DefragRequest, MemberRequest, MemberResult
from coordinator.journal.models import JournalReport, Writing
from coordinator.kube.documents import Document
from coordinator.retention.models import DeleteOptions, HoldRequest, PruneRequest, ReleaseOptions, Report
from coordinator.status.models import Status
from coordinator.status.notifications.models import PeerReport

MAX_BODY_BYTES = 64 << 10
MAX_KEY_LENGTH = 255
MAX_WAIT_SECONDS = 60
PROBLEM_TYPE = "application/problem+json"
KEY_HEADER = "Idempotency-Key"

Reply = type[BaseModel] | str  # A model, or the media type of a text.


STARTING_OVER = "/problems/starting-over"  # The type of a 503 after which the service is back in seconds.


class Problem(BaseModel):
    """An error, in the form of RFC 9457."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str = Field(description="The cause and the remedy.")


def problem_document(status: int, detail: str, kind: str = "about:blank") -> dict[str, Any]:
    """Return the JSON body of an error reply with this HTTP status."""
    return Problem(type=kind, title=HTTPStatus(status).phrase, status=status, detail=detail).model_dump()


class SnapshotList(BaseModel):
    """Every copy in every store, as a Kubernetes list."""

    apiVersion: Literal["v1"]
    kind: Literal["List"]
    metadata: Document
    items: list[Document] = Field(description="An ETCDSnapshotFile for each copy.")
    journal: JournalReport | None = Field(None, description="Present if a journal has been recorded.")
    journals: dict[str, JournalReport] = Field(
        default_factory=dict, description="Each store's journal, by name. Present if a destination has one."
    )


class PartialList(Problem):
    """The error for a store that could not be listed, with what the other stores hold."""

    errors: list[str] = Field(description="One for each store that could not be listed.")
    items: list[Document] = Field(description="The copies in the stores that could be listed.")
    journals: dict[str, JournalReport] = Field(
        default_factory=dict, description="Each store's journal, by name. Present if a destination has one."
    )


class RoundQuery(BaseModel):
    """The query of a request for a round."""

    wait: float = Field(0, ge=0, le=MAX_WAIT_SECONDS, description="Seconds to wait for the round to end.")

    @field_validator("wait", mode="wrap")
    @classmethod
    def _explain_range(cls, wait: object, validate: Callable[[object], float]) -> float:
        try:
            return validate(wait)
        except ValidationError:
            raise UsageError(f"wait must be a number of seconds from 0 to {MAX_WAIT_SECONDS}") from None


class SaveHeaders(BaseModel):
    """The headers of a request to save."""

    key: str = Field(
        "", alias=KEY_HEADER, max_length=MAX_KEY_LENGTH, description="The same key gives the same round."
    )

    @field_validator("key", mode="wrap")
    @classmethod
    def _check_length(cls, key: str, _: object) -> str:
        """Refuse an idempotency key that is too long.

        Pydantic's own string checks are not used, since they would refuse a header with bytes that are not
        UTF-8.
        """
        if len(key) > MAX_KEY_LENGTH:
            raise UsageError(f"the {KEY_HEADER} is longer than {MAX_KEY_LENGTH} characters", "use a UUID")
        return key


@dataclass(frozen=True)
class ApiRoute:
    """One method on one path: what it takes, what it replies, and who may call it."""

    id: str  # The operationId in the OpenAPI document.
    method: str
    path: str  # With each parameter in braces.
    summary: str
    replies: Mapping[int, Reply]  # By HTTP status. Those that follow from `access` and `body` are left out.
    body: type[BaseModel] | None = None
    query: type[BaseModel] | None = None
    headers: type[BaseModel] | None = None
    # The least that a caller must send. api-token is accepted wherever api-save-token is.
    access: Literal["open", "api-save-token", "api-token"] = "api-token"

    def path_with(self, **parameters: str) -> str:
        """Return the path with its parameters filled in and percent-encoded."""
        encoded = {name: quote(text, safe="", errors="surrogateescape") for name, text in parameters.items()}
        return self.path.format(**encoded)


def _get(
    id: str, path: str, summary: str, replies: Mapping[int, Reply], query: type[BaseModel] | None = None
) -> ApiRoute:
    """Declare a route that only reads, and so takes either token."""
    return ApiRoute(id, "GET", path, summary, replies, query=query, access="api-save-token")


def _open(id: str, path: str, summary: str, replies: Mapping[int, Reply]) -> ApiRoute:
    """Declare a route that needs no token."""
    return ApiRoute(id, "GET", path, summary, replies, access="open")


_SNAPSHOTS = "/v1/snapshots"
_ONE_SNAPSHOT = f"{_SNAPSHOTS}/{{name}}"
_HOLD = f"{_ONE_SNAPSHOT}/hold"
_REPORTS: Mapping[int, Reply] = {200: Report, 400: Problem, 500: Report}
_BY_NAME: Mapping[int, Reply] = {**_REPORTS, 404: Problem}

ROUTES = (
    SAVE := ApiRoute(
        "save",
        "POST",
        _SNAPSHOTS,
        "Run a round.",
        {201: Round, 202: Round, 400: Problem, 429: Problem, 500: Round, 503: Problem},
        body=SaveRequest,
        headers=SaveHeaders,
        access="api-save-token",
    ),
    LIST := _get("list", _SNAPSHOTS, "List the copies.", {200: SnapshotList, 502: PartialList}),
    ROUND := _get(
        "getRound", "/v1/rounds/{id}", "Follow a round.", {200: Round, 400: Problem, 404: Problem}, RoundQuery
    ),
    PRUNE := ApiRoute("prune", "POST", "/v1/prune", "Apply retention.", _REPORTS, PruneRequest),
    DELETE := ApiRoute(
        "delete",
        "DELETE",
        _ONE_SNAPSHOT,
        "Delete a snapshot.",
        {**_BY_NAME, 409: Report},
        query=DeleteOptions,
    ),
    HOLD := ApiRoute("hold", "PUT", _HOLD, "Protect a snapshot from removal.", _BY_NAME, HoldRequest),
    RELEASE := ApiRoute("release", "DELETE", _HOLD, "End a hold.", _BY_NAME, query=ReleaseOptions),
    STATUS := _get("status", "/v1/status", "Am I protected? 200 whatever the verdict.", {200: Status}),
    JOURNAL := _get("journal", "/v1/journal", "This instance's part in the journal.", {200: Writing}),
    MEMBER := _get(
        "member",
        "/v1/member",
        "With scope node: the state of this node's etcd member.",
        {200: MemberState, 404: Problem, 503: Problem},
    ),
    MEMBER_HASH := _get(
        "memberHash",
        "/v1/member/hash",
        "With scope node: the hash of the keys of this node's etcd member.",
        {200: MemberHash, 400: Problem, 404: Problem, 503: Problem},
        HashQuery,
    ),
    DEFRAG := ApiRoute(
        "defrag",
        "POST",
        "/v1/defrag",
        "Start to defragment etcd, or return the plan.",
        {200: Defrag, 202: Defrag, 400: Problem, 429: Problem},
        DefragRequest,
    ),
    DEFRAG_RUN := _get(
        "getDefrag",
        "/v1/defrag/{id}",
        "Follow a defrag.",
        {200: Defrag, 400: Problem, 404: Problem},
        RoundQuery,
    ),
    MEMBER_SPACE := _get(
        "memberSpace",
        "/v1/member/space",
        "With scope node: how full this node's etcd member is, and what it is busy with.",
        {200: MemberSpace, 400: Problem, 404: Problem, 503: Problem},
    ),
    MEMBER_DEFRAG := ApiRoute(
        "memberDefrag",
        "POST",
        "/v1/member/defrag",
        "With scope node: defragment this node's etcd member, as one step of a peer's run.",
        {200: MemberResult, 400: Problem, 404: Problem, 503: Problem},
        MemberRequest,
    ),
    NOTIFICATIONS := ApiRoute(
        "exchangeNotifications",
        "POST",
        "/v1/notifications/exchange",
        "With scope node: peers exchange what they observe, so that one of them sends the notifications.",
        {200: PeerReport, 400: Problem},
        PeerReport,
    ),
    PAGE := _get("page", "/", "The status page.", {200: "text/html"}, PageQuery),
    HEALTH := _open("health", "/healthz", "Whether the process answers.", {200: "text/plain"}),
    READINESS := _open("readiness", "/readyz", "503 while stopping.", {200: "text/plain", 503: Problem}),
    METRICS := _open("metrics", "/metrics", "Prometheus metrics.", {200: "text/plain"}),
    OPENAPI := _open("openapi", "/openapi.json", "This document.", {200: "application/json"}),
)

OPEN_PATHS = frozenset(route.path for route in ROUTES if route.access == "open")
