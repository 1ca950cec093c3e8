"""The OpenAPI document, arranged for a page."""

from collections import defaultdict
from typing import Any, NamedTuple

Schema = dict[str, Any]


class Field(NamedTuple):
    name: str
    place: str  # path, query or body
    type: str
    is_required: bool
    description: str


def describe(document: Schema) -> dict[str, Any]:
    """The operations under their tags, and the fields of the types that they answer with."""
    schemas, sections = document["components"]["schemas"], defaultdict(list)
    asked = set()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            fields = [
                Field(each["name"], each["in"], _type(each["schema"]), each["required"], each.get("description", ""))
                for each in operation.get("parameters", ())
            ]
            if body := operation.get("requestBody"):
                name = _type(body["content"]["application/json"]["schema"])
                asked.add(name)
                fields += _fields(schemas[name], "body")
            answers = {
                status: _type(content["schema"]) if "schema" in content else media_type
                for status, response in sorted(operation["responses"].items())
                for media_type, content in response.get("content", {}).items()
                if status.startswith("2")
            }
            told = {"method": method.upper(), "path": path, "fields": fields, "answers": answers}
            sections[operation["tags"][0]].append(operation | told)
    types = {name: _fields(schema, "") for name, schema in schemas.items() if name not in asked}
    return {"sections": dict(sections), "types": types}


def _fields(schema: Schema, place: str) -> list[Field]:
    return [
        Field(name, place, _type(each), name in schema.get("required", ()), each.get("description", ""))
        for name, each in schema.get("properties", {}).items()
    ]


def _type(schema: Schema) -> str:
    if "$ref" in schema:
        return str(schema["$ref"].rpartition("/")[2])
    if "anyOf" in schema:
        return " | ".join(_type(each) for each in schema["anyOf"] if each.get("type") != "null")
    if "enum" in schema:
        return " | ".join(schema["enum"])
    if schema.get("type") == "array":
        return f"[{_type(schema['items'])}]"
    return str(schema.get("format") or schema.get("type", "any"))
