"""Generates the OpenAPI document from the table of routes. Its schemas come from the routes' models."""

import functools
import re
from http import HTTPStatus
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import JsonSchemaMode, models_json_schema

from coordinator.api.routes import PROBLEM_TYPE, ROUTES, ApiRoute, Problem, Reply
from coordinator.kube.documents import Document

_SCHEMAS = "#/components/schemas/"


@functools.cache
def document() -> Document:
    """Return the OpenAPI 3.1 document. It is built once."""
    models: list[tuple[type[BaseModel], JsonSchemaMode]] = []
    paths: dict[str, Document] = {}
    for route in ROUTES:
        models += [(route.body, "validation")] if route.body else []
        models += [(reply, "serialization") for reply in route.replies.values() if isinstance(reply, type)]
        paths.setdefault(route.path, {})[route.method.lower()] = _describe(route)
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


def _describe(route: ApiRoute) -> Document:
    """Return the route's OpenAPI operation, with the errors that its token and its body can cause."""
    replies = dict(route.replies)
    described: Document = {"operationId": route.id, "summary": route.summary, "security": []}
    if route.access != "open":
        either = route.access == "api-save-token"
        described["description"] = "Takes api-token or api-save-token." if either else "Takes api-token only."
        described["security"] = [{"bearer": []}, {"basic": []}]
        replies |= {401: Problem} if route.method == "GET" else {401: Problem, 403: Problem}
    if route.body:
        described["requestBody"] = {"required": False, "content": _content(route.body)}
        replies[413] = Problem
    described["parameters"] = [
        *(
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall(r"{(\w+)}", route.path)
        ),
        *_parameters(route.query, "query"),
        *_parameters(route.headers, "header"),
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
