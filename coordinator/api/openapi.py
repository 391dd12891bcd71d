"""The OpenAPI document. Its schemas come from the models that the routes read and write."""

import functools
import re
from http import HTTPStatus
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import JsonSchemaMode, models_json_schema

from coordinator.api.access import save_token_may
from coordinator.api.routes import OPEN_PATHS, PROBLEM_TYPE, ROUTES, ApiRoute, Problem, Reply
from coordinator.kube.documents import Document

_SCHEMAS = "#/components/schemas/"


@functools.cache
def document() -> Document:
    models: list[tuple[type[BaseModel], JsonSchemaMode]] = []
    paths: dict[str, Document] = {}
    for operation in ROUTES:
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


def _describe(operation: ApiRoute) -> Document:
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
