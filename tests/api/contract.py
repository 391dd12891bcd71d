"""Checks a service's replies against its own OpenAPI document."""

import re

import jsonschema


def validate(document, schema, value):
    jsonschema.Draft202012Validator(schema | {"components": document["components"]}).validate(value)


def checked(instance):
    """From now on each reply must have a status, a media type and a body that its route lists."""
    document, send = instance.get("/openapi.json").json(), instance.request

    def request(method, path, body=None, **options):
        reply = send(method, path, body, **options)
        for pattern, operations in document["paths"].items():
            operation = operations.get(method.lower())
            if operation and re.fullmatch(re.sub(r"{\w+}", "[^/]+", pattern), path.partition("?")[0]):
                content = operation["responses"][str(reply.status)]["content"]
                if schema := content[reply.headers.get_content_type()].get("schema"):
                    validate(document, schema, reply.json())
                if isinstance(body, dict) and reply.status < 300:
                    validate(
                        document, operation["requestBody"]["content"]["application/json"]["schema"], body
                    )
                return reply
        assert reply.status in (404, 405)
        return reply

    instance.request = request
    return instance
