import codecs
import gzip
import json
import zlib
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, TypedDict

import attrs
import cbor2
import msgspec
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leveret import InvalidMessage, limits
from leveret.codec import CBOR, JSON, Decoder, encode
from leveret.errors import InvalidPayload, PastLimit, Undecodable


class AsStruct(msgspec.Struct):
    id: int
    price: Decimal
    at: datetime


@dataclass
class AsDataclass:
    id: int
    price: Decimal
    at: datetime


class AsTypedDict(TypedDict):
    id: int
    price: Decimal
    at: datetime


@attrs.define
class AsAttrs:
    id: int
    price: Decimal
    at: datetime


class AsModel(pydantic.BaseModel):
    id: int
    price: Decimal
    at: datetime


class AsStrictModel(AsModel, strict=True):
    pass


@pydantic.dataclasses.dataclass
class AsPydanticDataclass:
    id: int
    price: Decimal
    at: datetime


KINDS = [AsStruct, AsDataclass, AsTypedDict, AsAttrs, AsModel, AsStrictModel, AsPydanticDataclass]
FIELDS = {"id": 7, "price": Decimal("0.10"), "at": datetime(2030, 1, 2, tzinfo=UTC)}
PLAIN = {"id": 7, "price": "0.10", "at": "2030-01-02T00:00:00Z"}
formats = pytest.mark.parametrize(("label", "dump"), [(JSON, msgspec.json.encode), (CBOR, cbor2.dumps)])


@formats
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_payload(kind, label, dump):
    decoder, payload = Decoder(kind), kind(**FIELDS)
    assert Decoder(dict).decode(encode(payload, label), label) == PLAIN
    assert decoder.decode(encode(payload, label), label) == payload
    assert decoder.decode(dump({**FIELDS, "unknown": 1}), label) == payload
    with pytest.raises(InvalidPayload, match=r"\bid\b"):
        decoder.decode(dump({**PLAIN, "id": "seven"}), label)
    with pytest.raises(InvalidPayload, match="price"):
        decoder.decode(dump({"id": 7}), label)


@formats
def test_models_inside_other_types_and_aliases(label, dump):
    class Named(pydantic.BaseModel):
        vm_id: int = pydantic.Field(alias="vmId")

    @dataclass
    class Outer:
        inner: Named
        by_number: dict[int, str]

    for kind, payload in ((list[Named], [Named(vmId=1)]), (Outer, Outer(Named(vmId=1), {1: "a"}))):
        assert Decoder(kind).decode(encode(payload, label), label) == payload


def gzipped(body):
    return gzip.compress(body, mtime=0)


BODY = '{"name": "Zoë"}'


@pytest.mark.parametrize(
    ("body", "content_type", "encoding"),
    [
        (BODY.encode(), None, None),
        (BODY.encode(), "Application/JSON; charset=utf-8", None),
        (BODY.encode(), "application/cloudevents+json", "identity"),
        (BODY.encode(), "text/plain", "UTF-8"),
        (codecs.BOM_UTF8 + BODY.encode() + b"\r\n", JSON, None),
        (BODY.encode("latin-1"), 'application/json; charset="ISO-8859-1"', None),
        (BODY.encode("utf-16"), JSON, "UTF-16"),
        (gzipped(BODY.encode()), JSON, "gzip"),
        (gzipped(BODY.encode()), JSON, "gzip:UTF-8"),
        (zlib.compress(BODY.encode()), JSON, "deflate, UTF-8"),
        (gzipped(cbor2.dumps({"name": "Zoë"})), CBOR, "gzip"),
    ],
)
def test_ordinary_variations_are_read(body, content_type, encoding):
    assert Decoder(dict).decode(body, content_type, encoding) == {"name": "Zoë"}


@pytest.mark.parametrize(
    ("body", "content_type", "encoding", "cause"),
    [
        (b'{"a":', JSON, None, "not JSON"),
        (b'{"id": "wrong, and then broken",', JSON, None, "not JSON"),
        (b"\xff\xfe\x00", JSON, None, "not UTF-8"),
        (b"", JSON, None, "empty"),
        (b"", CBOR, None, "empty"),
        (b"\x01\x02", CBOR, None, "more follows"),
        (b"{}", "application/xml", None, "application/xml"),
        (b"{}", JSON, "br", "'br'"),
        (b"{}", JSON, "base64", "base64"),
        (b"{}", JSON, "gzip", "decompressed"),
        (gzipped(b"{}")[:-4], JSON, "gzip", "cut short"),
    ],
)
@pytest.mark.parametrize("kind", [AsStruct, AsModel])
def test_what_cannot_be_parsed_names_the_cause(kind, body, content_type, encoding, cause):
    with pytest.raises(Undecodable, match=cause):
        Decoder(kind).decode(body, content_type, encoding)


def test_a_bytes_payload_takes_anything():
    assert Decoder(bytes).decode(b"\xff", "image/png", "br") == b"\xff"


def test_size_limits():
    with pytest.raises(PastLimit, match="max_body_size"):
        Decoder(bytes, 10).decode(b" " * 11)
    with pytest.raises(PastLimit, match="decompressed"):
        Decoder(dict, 10_000).decode(gzipped(b" " * 1_000_000 + b"{}"), JSON, "gzip")


def nested(depth, core):
    for level in range(depth):
        core = [core] if level % 2 else {"k": core}
    return core


@formats
@given(text=st.text('[]{}"\\a', max_size=30))
def test_the_nesting_limit_is_exact_whatever_strings_hold(label, dump, text):
    deepest = [text, nested(limits.NESTING - 1, text)]
    assert Decoder(Any).decode(encode(deepest, label), label) == deepest
    with pytest.raises(InvalidMessage, match="nested"):
        encode([deepest], label)
    with pytest.raises(PastLimit, match="nested"):
        Decoder(Any).decode(dump([deepest]), label)


def test_wide_is_not_deep():
    wide = [{"text": "[" * 300}] * 1000
    assert Decoder(list).decode(json.dumps(wide).encode(), JSON) == wide


@pytest.mark.parametrize("label", [JSON, CBOR])
def test_what_cannot_be_encoded_is_refused(label):
    circle = []
    circle.append(circle)
    for payload in (object(), {"text": "\ud800"}, circle):
        with pytest.raises(InvalidMessage, match="cannot encode"):
            encode(payload, label)


@given(st.binary(max_size=40), st.sampled_from([JSON, CBOR]), st.sampled_from(KINDS))
def test_any_bytes_end_in_one_of_two_errors(body, label, kind):
    with pytest.raises((Undecodable, InvalidPayload)):
        Decoder(kind).decode(body, label)
