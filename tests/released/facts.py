"""Turning documents into sets of plain statements, so that a lost key or type is a missing statement."""

from prometheus_client.parser import text_string_to_metric_families

_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
_BY_NAME = ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")


def assert_kept(released, present):
    released = set(released)
    assert released, "nothing was found in the release, so nothing would be checked"
    lost = sorted(released - set(present))
    assert not lost, "true of the release, but no longer:\n" + "\n".join(map(str, lost))


def json_shape(value, path=""):
    """Each key of a JSON value, and its type unless it is null."""
    yield f"{path} exists"
    if isinstance(value, dict):
        for key, item in value.items():
            yield from json_shape(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from json_shape(item, f"{path}[]")
    if value is not None:
        yield f"{path} is {'number' if type(value) in (int, float) else type(value).__name__}"


def json_values(value, path=""):
    """Each value in nested objects, with its path."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from json_values(item, f"{path}.{key}")
    else:
        yield f"{path} = {value!r}"


def schema_shape(schema, document, path="", *, is_input):
    """Each key, type and listed value of a JSON schema. The names of its definitions play no part."""

    def below(part, more=""):
        return schema_shape(part, document, path + more, is_input=is_input)

    if not isinstance(schema, dict):
        return
    yield f"{path} exists"
    if reference := schema.get("$ref"):
        target = document
        for step in reference.split("/")[1:]:
            target = target[step]
        yield from below(target)
    for choice in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())):
        yield from below(choice)
    types = schema.get("type", [])
    yield from (f"{path} may be of type {name}" for name in ([types] if isinstance(types, str) else types))
    values = [schema["const"]] if "const" in schema else schema.get("enum", ())
    yield from (f"{path} may be {value!r}" for value in values)
    for key, part in schema.get("properties", {}).items():
        yield from below(part, f".{key}")
        required = key in schema.get("required", ())
        if required != is_input:
            yield f"{path}.{key} is {'always given' if required else 'optional'}"
    if is_input and "properties" in schema and not schema.get("required"):
        yield f"{path} needs no key"
    for keyword, more in (("items", "[]"), ("additionalProperties", ".*"), ("propertyNames", " key")):
        yield from below(schema.get(keyword), more)


def api_shape(document):
    """Each route of an OpenAPI document, with its access, parameters, body and replies."""
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            yield from (f"{route} allows {list(way)}" for way in operation["security"] or [{}])
            for parameter in operation["parameters"]:
                where = f"{route} {parameter['in']} {parameter['name']}"
                yield from schema_shape(parameter["schema"], document, where, is_input=True)
            for part, message in {"body": operation.get("requestBody", {}), **operation["responses"]}.items():
                for media_type, content in message.get("content", {}).items():
                    where = f"{route} {part} {media_type} "
                    yield from schema_shape(
                        content.get("schema", {}), document, where, is_input=part == "body"
                    )


def metrics_shape(text):
    """Each metric's type, and the label names and histogram buckets of its series."""
    for family in text_string_to_metric_families(text):
        yield f"{family.name} is a {family.type}"
        for sample in family.samples:
            yield f"{sample.name} has the labels {sorted(sample.labels)}"
            if "le" in sample.labels:
                yield f"{sample.name} has the bucket {sample.labels['le']}"


def refused_calls(released, present):
    """The ways in which a call that fitted the released signature does not fit the present one."""
    if present is None:
        yield "it cannot be called"
        return
    if released["async"] != present["async"]:
        yield "it was a coroutine function" if released["async"] else "it became a coroutine function"
    old, new = released["parameters"], present["parameters"]
    kinds = {kind for _, kind, _ in new}
    new_order = [name for name, kind, _ in new if kind in _POSITIONAL]
    keywords = {name for name, kind, _ in new if kind in _BY_NAME}
    needed = set()
    for position, (name, kind, required) in enumerate(old):
        successor = name
        if kind.startswith("VAR_") and kind not in kinds:
            yield f"it no longer takes *{name}"
        if kind == "POSITIONAL_ONLY" and position < len(new_order):
            successor = new_order[position]
        elif kind in _POSITIONAL and new_order[position : position + 1] != [name]:
            yield f"{name} is no longer argument {position + 1}"
        if kind in _BY_NAME and name not in keywords:
            yield f"{name} is no longer taken by name"
        if required:
            needed.add(successor)
    yield from (f"{name} is now required" for name, _, required in new if required and name not in needed)
