import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leveret import InvalidMessage, UsageError, limits
from leveret.ops.documents import checked, read_documents

CLEAN = [b'{"vm":"a [{\\"\xc3\xa9 \xe2\x80\xa8","cost":12.10}', b'{"n":[1e400,-0.0,123456789012345678901234567890.5]}']


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("documents") / "events.jsonl"

    def read(content):
        path.write_bytes(content)
        return [document.body for document in read_documents(str(path))]

    return read


@pytest.mark.parametrize(
    "content",
    [
        b"%b\n%b\n",
        b"%b\n%b",
        b"\xef\xbb\xbf%b\r\n%b\r\n",
        b"\xef\xbb\xbf%b\n\xef\xbb\xbf%b\n",
        b"%b\r%b\r",
        b"\n\n  %b \t\n \r\n%b\n\n",
    ],
)
def test_files_as_people_save_them_give_the_same_bodies_with_numbers_as_written(read, content):
    assert read(content % tuple(CLEAN)) == CLEAN


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text('ab{}[]"\\\n é'),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('a"{\\'), inner),
    max_leaves=8,
)


@given(st.lists(values, max_size=4), st.sampled_from([None, 0, 2, "\t"]))
def test_pretty_printed_documents_give_the_same_bodies(read, documents, indent):
    content = "\n".join(json.dumps(each, indent=indent) for each in documents)
    assert read(content.encode()) == [json.dumps(each, separators=(",", ":")).encode() for each in documents]


@pytest.mark.parametrize(
    ("content", "told"),
    [
        (b'{"a":1}\n\n{"a":2,}\n', r"line 3: not JSON: trailing comma.*column 8"),
        (b'{"a":1}\n{"a":2\n{"a":3}\n', r"line 2: not JSON: .*at line 3, column 1"),
        (b'{"a":1}\n{"a":"x\n{"a":3}\n', r"line 2: not JSON"),
        (b'{"a":1}\n{"a":', r"line 2: .*cut short"),
        (b'{\n "a": 1,\n "b": oops\n}', r"line 1: .*at line 3, column 7"),
        (b'{"a":1} {"a":2}', r"line 1: .*trailing"),
        (b'1\n{"a":NaN}', r"line 2: not JSON"),
        (b'1\n{"a":"caf\xe9"}', r"line 2: not UTF-8"),
        ('{"a":1}'.encode("utf-16"), r"line 1: not UTF-8"),
        (b"[" * 5000 + b"]" * 5000, r"line 1: nested more than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_names_its_line(read, content, told):
    with pytest.raises(InvalidMessage, match=told):
        read(content)


def test_the_size_limit_is_exact_and_does_not_hide_a_missing_bracket(read, monkeypatch):
    monkeypatch.setattr(limits, "BODY_BYTES", 1000)
    assert len(read(b'"%b"\r\n' % (b"x" * 998))[0]) == 1000
    for content in (b'1\n"%b"\n' % (b"x" * 999), b"1\n" + b"9" * 5000, b"1\n[\n" + b"1,\n" * 1000):
        with pytest.raises(InvalidMessage, match="line 2: the document is larger"):
            read(content)
    with pytest.raises(InvalidMessage, match=r"line 1: not JSON: .*at line 2"):
        read(b'{"a":1\n' + b'{"a":1}\n' * 1000)


def test_a_file_that_cannot_be_read_is_named(tmp_path):
    for path in (tmp_path, tmp_path / "missing.json"):
        with pytest.raises(UsageError, match=f"cannot read {path}"):
            list(read_documents(str(path)))


def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr("leveret.ops.documents.RUN_BYTES", 100_000)
    path = tmp_path / "large.jsonl"
    path.write_bytes(b'"%b"\n' % (b"x" * 5000) * 2000)
    tracemalloc.start()
    try:
        with checked(read_documents(str(path))) as file:
            count = sum(map(len, file.runs()))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 2000
    assert peak < path.stat().st_size / 5
