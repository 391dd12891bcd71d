"""The OpenAPI document. Its schemas come from the models that the routes read and write."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, Literal

from pydantic import BaseModel, Field
from pydantic.json_schema import JsonSchemaMode, models_json_schema

from coordinator.api.access import OPEN_PATHS, save_token_may
from coordinator.api.parsing import MAX_KEY_LENGTH, MAX_WAIT_SECONDS
from coordinator.api.problems import PROBLEM_TYPE, Problem
from coordinator.backup.models import Round, SaveRequest
from coordinator.datastores.etcd.member_state import HashQuery, MemberHash, MemberState
from coordinator.journal.models import JournalReport, Writing
from coordinator.kube.documents import Document
from coordinator.retention.models import DeleteOptions, HoldRequest, PruneRequest, ReleaseOptions, Report
from coordinator.status.models import Status

Reply = type[BaseModel] | str  # A model, or the media type of a text.
_SCHEMAS = "#/components/schemas/"


class SnapshotList(BaseModel):
    apiVersion: Literal["v1"]
    kind: Literal["List"]
    metadata: Document
    items: list[Document] = Field(description="An ETCDSnapshotFile for each copy.")
    journal: JournalReport | None = Field(None, description="Present if the store has one.")


class PartialList(Problem):
    errors: list[str] = Field(description="One for each store that could not be listed.")
    items: list[Document] = Field(description="The copies in the other store.")


class RoundQuery(BaseModel):
    wait: float = Field(0, ge=0, le=MAX_WAIT_SECONDS, description="Seconds to wait for the round's end.")


class SaveHeaders(BaseModel):
    key: str = Field(
        "",
        alias="Idempotency-Key",
        max_length=MAX_KEY_LENGTH,
        description="The same key gives the same round.",
    )


@dataclass(frozen=True)
class Operation:
    id: str
    method: str
    path: str
    summary: str
    replies: Mapping[int, Reply]
    body: type[BaseModel] | None = None
    query: type[BaseModel] | None = None
    headers: type[BaseModel] | None = None


_REPORTS: Mapping[int, Reply] = {200: Report, 400: Problem, 500: Report}
_NAMED: Mapping[int, Reply] = {**_REPORTS, 404: Problem}
_SAVED: Mapping[int, Reply] = {201: Round, 202: Round, 400: Problem, 429: Problem, 500: Round, 503: Problem}
_SNAPSHOT = "/v1/snapshots/{name}"

OPERATIONS = (
    Operation("save", "POST", "/v1/snapshots", "Run a round.", _SAVED, SaveRequest, headers=SaveHeaders),
    Operation("list", "GET", "/v1/snapshots", "List the copies.", {200: SnapshotList, 502: PartialList}),
    Operation(
        "getRound",
        "GET",
        "/v1/rounds/{id}",
        "Follow a round.",
        {200: Round, 400: Problem, 404: Problem},
        query=RoundQuery,
    ),
    Operation("prune", "POST", "/v1/prune", "Apply retention.", _REPORTS, PruneRequest),
    Operation(
        "delete", "DELETE", _SNAPSHOT, "Delete a snapshot.", {**_NAMED, 409: Report}, query=DeleteOptions
    ),
    Operation("hold", "PUT", f"{_SNAPSHOT}/hold", "Protect a snapshot from removal.", _NAMED, HoldRequest),
    Operation("release", "DELETE", f"{_SNAPSHOT}/hold", "End a hold.", _NAMED, query=ReleaseOptions),
    Operation("status", "GET", "/v1/status", "Am I protected? 200 whatever the verdict.", {200: Status}),
    Operation("journal", "GET", "/v1/journal", "This instance's part in the journal.", {200: Writing}),
    Operation(
        "member",
        "GET",
        "/v1/member",
        "With scope node: the state of this node's etcd member.",
        {200: MemberState, 404: Problem, 503: Problem},
    ),
    Operation(
        "memberHash",
        "GET",
        "/v1/member/hash",
        "With scope node: the hash of the keys of this node's etcd member.",
        {200: MemberHash, 400: Problem, 404: Problem, 503: Problem},
        query=HashQuery,
    ),
    Operation("page", "GET", "/", "The status page.", {200: "text/html"}),
    Operation("health", "GET", "/healthz", "Whether the process answers.", {200: "text/plain"}),
    Operation("readiness", "GET", "/readyz", "503 while stopping.", {200: "text/plain", 503: Problem}),
    Operation("metrics", "GET", "/metrics", "Prometheus metrics.", {200: "text/plain"}),
    Operation("openapi", "GET", "/openapi.json", "This document.", {200: "application/json"}),
)


@functools.cache
def document() -> Document:
    models: list[tuple[type[BaseModel], JsonSchemaMode]] = []
    paths: dict[str, Document] = {}
    for operation in OPERATIONS:
        models += [(operation.body, "validation")] if operation.body else []
        models += [
            (reply, "serialization") for reply in operation.replies.values() if isinstance(reply, type)
        ]
        paths.setdefault(operation.path, {})[operation.method.lower()] = _describe(operation)
    _, schemas = models_json_schema(list(dict.fromkeys(models)), ref_template=_SCHEMAS + "{model}")
    return {
        "openapi": "3.1.0",
        "info": {"title": "etcd snapshot coordinator", "version": "1"},
        "paths": paths,
        "components": {
            "schemas": schemas["$defs"],
            "securitySchemes": {
                "bearer": {"type": "http", "scheme": "bearer"},
                "basic": {"type": "http", "scheme": "basic", "description": "The token is the password."},
            },
        },
    }


def _describe(operation: Operation) -> Document:
    replies = dict(operation.replies)
    described: Document = {"operationId": operation.id, "summary": operation.summary, "security": []}
    if operation.path not in OPEN_PATHS:
        either = save_token_may(operation.method, operation.path)
        described["description"] = "Takes api-token or api-save-token." if either else "Takes api-token only."
        described["security"] = [{"bearer": []}, {"basic": []}]
        replies |= {401: Problem} if operation.method == "GET" else {401: Problem, 403: Problem}
    if operation.body:
        described["requestBody"] = {"required": False, "content": _content(operation.body)}
        replies[413] = Problem
    described["parameters"] = [
        *(
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall(r"{(\w+)}", operation.path)
        ),
        *_parameters(operation.query, "query"),
        *_parameters(operation.headers, "header"),
    ]
    described["responses"] = {
        str(status): {
            "description": HTTPStatus(status).phrase,
            # Any route's unexpected error is a 500 too.
            "content": _content(reply) | (_content(Problem) if status == 500 else {}),
        }
        for status, reply in sorted(replies.items())
    } | {"default": {"description": "Any other error.", "content": _content(Problem)}}
    return described


def _parameters(model: type[BaseModel] | None, place: str) -> list[Document]:
    properties = model.model_json_schema()["properties"] if model else {}
    return [{"name": name, "in": place, "schema": schema} for name, schema in properties.items()]


def _content(reply: Reply) -> dict[str, Any]:
    if isinstance(reply, str):
        return {reply: {}}
    media_type = PROBLEM_TYPE if issubclass(reply, Problem) else "application/json"
    return {media_type: {"schema": {"$ref": _SCHEMAS + reply.__name__}}}
