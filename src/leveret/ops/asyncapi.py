"""A service as an AsyncAPI 3 document, made from its handlers' types."""

import inspect
import re
import types
import typing
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import asdict
from itertools import chain, count
from typing import Any

import msgspec

from leveret import codec, keys
from leveret.broker.rabbitmq.url import parse_url
from leveret.codec import pydantic_adapter
from leveret.errors import CommandError, UsageError
from leveret.handlers import Handler, underlying, without_errors
from leveret.service import Service
from leveret.topology import Binding, Lane

Json = dict[str, Any]

_SCHEMAS = "#/components/schemas/"
_OWN_DEFINITIONS = "#/$defs/"
_BINDING_VERSION = {"bindingVersion": "0.3.0"}
_WILDCARDS = {"*": ("word", "Any one word."), "#": ("words", "Any number of words between dots, even none.")}
_ANYTHING = {"description": "Any value."}  # msgspec takes an empty schema for none
_ERROR = {
    "type": "object",
    "properties": {"type": {"type": "string"}, "message": {"type": "string"}},
    "required": ["type", "message"],
}

# Where JSON Schema nests schemas, as opposed to data such as a default.
_HOLD_SCHEMAS = {"items", "prefixItems", "additionalProperties", "propertyNames", "contains", "contentSchema"}
_HOLD_SCHEMAS |= {"allOf", "anyOf", "oneOf", "not", "if", "then", "else"}
_HOLD_NAMED_SCHEMAS = {"properties", "patternProperties"}


def asyncapi_document(service: Service, version: str = "1.0.0", urls: Sequence[str] = ()) -> Json:
    """What the service receives, and the results of its commands. `urls` become servers, without credentials."""
    if not any(service.definition.handlers.values()):
        raise UsageError(f"the service {service.name!r} has no handlers to describe")
    document = _Document(service)
    for lane, bindings in service.definition.bindings.items():
        for binding in bindings:
            document.add(lane, binding)
    servers = {f"node{number}": _server(url) for number, url in enumerate(urls, 1)}
    return {
        "asyncapi": "3.0.0",
        "info": {"title": service.name, "version": version},
        **({"servers": servers} if servers else {}),
        "defaultContentType": codec.content_type_of(service.definition.settings.format),
        "channels": document.channels,
        "operations": document.operations,
        "components": {"messages": document.messages, "schemas": document.schemas.by_name},
    }


class _Document:
    def __init__(self, service: Service) -> None:
        self.channels: Json = {}
        self.operations: Json = {}
        self.messages: Json = {}
        self.schemas = _Schemas()
        self._definition = definition = service.definition
        self._exchanges = {each.name: each for each in (*definition.settings.names.exchanges(), *definition.exchanges)}
        self._message_ids: dict[str, list[str]] = {}  # by lane and key
        self._added: list[Binding] = []

    def add(self, lane: Lane, binding: Binding) -> None:
        if binding in self._added:
            return
        self._added.append(binding)
        handlers = self._handlers_behind(lane, binding)
        messages = [id for key, handler in handlers.items() for id in self._received(lane, key, handler)]
        channel = self._channel(binding.key or binding.exchange, binding.exchange, messages, **_address(binding.key))
        operation = self.operations[channel] = {
            "action": "receive",
            **_refer_to(channel, messages),
            "bindings": {"amqp": {"cc": [binding.key], "ack": True, **_BINDING_VERSION}},
            "x-leveret-queue": self._definition.layout.queue(lane),
        }
        if binding.arguments:
            operation["x-leveret-binding-arguments"] = dict(binding.arguments)
        if len(handlers) == 1:
            [(key, handler)] = handlers.items()
            operation.update(_described(handler))
            if handler.kind == "command":
                operation["reply"] = self._reply(key, binding.exchange, handler)

    def _handlers_behind(self, lane: Lane, binding: Binding) -> dict[str, Handler]:
        handlers = dict(self._definition.handlers[lane])
        exchange = self._exchanges.get(binding.exchange)
        if binding.key in handlers:
            return {binding.key: handlers[binding.key]}
        if not binding.key or (exchange and exchange.type in ("fanout", "headers")):
            return handlers  # any key can arrive
        return {key: handler for key, handler in handlers.items() if keys.overlap(key, binding.key)}

    def _received(self, lane: Lane, key: str, handler: Handler) -> list[str]:
        known = self._message_ids.setdefault(f"{lane} {key}", [])
        if not known:
            payload = self.schemas.of(handler, handler.payload_type, "validation")
            status = "success" if handler.kind == "result" else None
            known.append(self._message(key, payload, status, correlated=handler.kind != "event"))
            if handler.takes_errors:
                known.append(self._message(f"{key}.error", _ERROR, "error"))
        return known

    def _reply(self, key: str, exchange: str, handler: Handler) -> Json:
        messages = [
            self._message(f"{key}.result", self.schemas.of(handler, _result_type(handler), "serialization"), "success"),
            self._message(f"{key}.error", _ERROR, "error"),
        ]
        address = {"description": "The command's reply_to property.", "location": "$message.header#/reply_to"}
        channel = self._channel(f"{key}.results", exchange, messages, address=None)
        return {"address": address, **_refer_to(channel, messages)}

    def _message(self, name: str, payload: Json | None, status: str | None, correlated: bool = True) -> str:
        headers: Json = {"type": "object", "properties": {"conversation_id": {"type": "string"}}}
        if status:
            headers["properties"]["status"] = {"type": "string", "const": status}
        message: Json = {"name": name, "headers": headers, "payload": payload}
        if payload is None:
            message |= {"contentType": "application/octet-stream", "payload": {"type": "string", "format": "binary"}}
        if correlated:
            message["correlationId"] = {"location": "$message.header#/correlation_id"}
        self.messages[id := _new_id(name, self.messages)] = message
        return id

    def _channel(self, name: str, exchange: str, messages: list[str], **address: Any) -> str:
        described: Json = {"name": exchange}
        if declared := self._exchanges.get(exchange):  # of somebody else's, only the name is known
            described |= {"durable": True, "autoDelete": declared.auto_delete}
            if not declared.type.startswith("x-"):
                described["type"] = declared.type
        self.channels[id := _new_id(name, self.channels)] = {
            **address,
            "messages": {each: {"$ref": f"#/components/messages/{each}"} for each in messages},
            "bindings": {"amqp": {"is": "routingKey", "exchange": described, **_BINDING_VERSION}},
        }
        return id


class _Schemas:
    """Types share a definition if they have the same name and shape. Two shapes of one name are numbered."""

    def __init__(self) -> None:
        self.by_name: Json = {}

    def of(self, handler: Handler, kind: Any, mode: str) -> Json | None:
        """None stands for a raw body."""
        try:
            return None if kind is bytes else self._add(kind, mode)
        except (TypeError, NameError, RuntimeError) as error:  # pydantic's errors are one of these
            raise UsageError(f"{handler.name}: {kind!r} has no JSON schema: {error}") from None

    def _add(self, kind: Any, mode: str) -> Json:
        if adapter := pydantic_adapter(kind):
            schema = adapter.json_schema(mode=mode)
            if hasattr(kind, "model_fields") and "$ref" not in schema:  # name it, as pydantic does a nested model
                definitions = schema.pop("$defs", {})
                name = _new_id(kind.__name__, definitions)
                schema = {"$ref": _OWN_DEFINITIONS + name, "$defs": {**definitions, name: schema}}
        else:
            schema = msgspec.json.schema(
                kind, schema_hook=lambda cls: _ANYTHING if cls is object else self._add(cls, mode)
            )
        definitions = schema.pop("$defs", {})
        tried: set[str] = set()
        names: dict[str, str] = {}
        clashing = list(definitions)
        while True:  # a new name changes whatever refers to it, which may then clash in turn
            for name in clashing:
                names[name] = _new_id(name, tried)
                tried.add(names[name])
            converted = {name: _draft_7(each, names.__getitem__) for name, each in definitions.items()}
            clashing = [name for name, each in converted.items() if self.by_name.get(names[name], each) != each]
            if not clashing:
                self.by_name |= {names[name]: each for name, each in converted.items()}
                return dict(_draft_7(schema, names.__getitem__))


def _draft_7(schema: Any, rename: Callable[[str], str]) -> Any:
    """AsyncAPI's schemas extend draft 7, while msgspec and pydantic write draft 2020-12."""
    if isinstance(schema, list):
        return [_draft_7(each, rename) for each in schema]
    if not isinstance(schema, dict):
        return schema
    converted = dict(schema)
    for word, value in schema.items():
        if word in _HOLD_SCHEMAS:
            converted[word] = _draft_7(value, rename)
        elif word in _HOLD_NAMED_SCHEMAS:
            converted[word] = {name: _draft_7(each, rename) for name, each in value.items()}
    converted.pop("discriminator", None)  # AsyncAPI's means inheritance; each member's tag still tells them apart
    if (first_items := converted.pop("prefixItems", None)) is not None:
        if "items" in converted:
            converted["additionalItems"] = converted.pop("items")
        if first_items:
            converted["items"] = first_items
    if (target := converted.pop("$ref", None)) is not None:
        if target.startswith(_OWN_DEFINITIONS):
            target = _SCHEMAS + rename(target.removeprefix(_OWN_DEFINITIONS))
        if not converted:
            return {"$ref": target}
        converted["allOf"] = [{"$ref": target}, *converted.get("allOf", [])]  # draft 7 ignores a reference's siblings
    return converted


def _result_type(handler: Handler) -> Any:
    annotation = inspect.signature(handler.function).return_annotation
    if annotation in (inspect.Signature.empty, CommandError):
        return Any
    holder = types.SimpleNamespace(__annotations__={"it": annotation})
    try:
        hints = typing.get_type_hints(holder, getattr(underlying(handler.function), "__globals__", {}), None, True)
    except NameError as error:
        raise UsageError(f"{handler.name}: its result's type must be a name in its module: {error}") from None
    return Any if hints["it"] in (typing.NoReturn, typing.Never) else without_errors(hints["it"])[0]


def _described(handler: Handler) -> Json:
    described: Json = {"x-leveret-handler": handler.name, "x-leveret-kind": handler.kind}
    if handler.batch:  # each message still holds one payload
        described["x-leveret-batch"] = asdict(handler.batch)
    summary, _, rest = (inspect.getdoc(underlying(handler.function)) or "").partition("\n\n")
    if summary:
        described["summary"] = " ".join(summary.split())
    if rest:
        described["description"] = rest
    return described


def _address(key: str) -> Json:
    """An address cannot hold a wildcard, so each becomes a parameter."""
    words, parameters = keys.words(key), dict[str, Json]()
    for position, word in enumerate(words):
        if word in _WILDCARDS:
            name, description = _WILDCARDS[word]
            parameters[name := _new_id(name, parameters)] = {"description": description}
            words[position] = f"{{{name}}}"
    return {"address": ".".join(words) or None, **({"parameters": parameters} if parameters else {})}


def _refer_to(channel: str, messages: list[str]) -> Json:
    return {
        "channel": {"$ref": f"#/channels/{channel}"},
        "messages": [{"$ref": f"#/channels/{channel}/messages/{each}"} for each in messages],
    }


def _server(url: str) -> Json:
    node = parse_url(url)
    host = f"[{node.host}]" if ":" in node.host else node.host
    server = {"host": f"{host}:{node.port}", "protocol": "amqps" if node.ssl_options else "amqp"}
    path = {} if node.virtual_host == "/" else {"pathname": f"/{node.virtual_host}"}
    return {**server, "protocolVersion": "0.9.1", **path}


def _new_id(name: str, taken: Container[str]) -> str:
    stem = re.sub(r"[^A-Za-z0-9._-]", "_", name) or "_"
    candidates: Iterator[str] = chain([stem], (f"{stem}{number}" for number in count(2)))
    return next(each for each in candidates if each not in taken)
