import gzip
import json
import tracemalloc

import pytest

from worker.runtime import inputs
from worker.runtime.exits import ConfigError
from worker.runtime.inputs import read_all, read_lines, read_rows

VALUES = [{"text": "é 😀 \u2028\x85 end"}, {"list": [1, {"deep": None}]}]
FIRST, SECOND = (json.dumps(value, ensure_ascii=False) for value in VALUES)
LAYOUTS = {
    "lines": f"{FIRST}\n{SECOND}\n",
    "no last line feed": f"{FIRST}\n{SECOND}",
    "blank lines": f"\n \n{FIRST}\n\n\t\n{SECOND}\n\n",
    "joined files": f"{FIRST}\n\ufeff{SECOND}\n",
    "joined arrays": f"[{FIRST}]\n[{SECOND}]\n",
    "array": f"[{FIRST}, {SECOND}]",
    "indented array": "\n" + json.dumps(VALUES, indent=2, ensure_ascii=False),
    "indented objects": "\n".join(json.dumps(value, indent=2) for value in VALUES),
}


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "input"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.mark.parametrize("text", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_file_reads_the_same_however_it_was_saved(saved, text, encoding):
    for bom in ("", "\ufeff"):
        for ending in ("\n", "\r\n", "\r"):
            rows = read_rows(saved((bom + text.replace("\n", ending)).encode(encoding)))
            assert [(row.position, row.value) for row in rows] == list(enumerate(VALUES))


@pytest.mark.parametrize(
    "broken", [b'{"a": ', b"words", b"[INFO] done", b'{"a": "\xe9"}', b"[" * 5000 + b"]"], ids=len
)
@pytest.mark.parametrize("position", [0, 1, 2])
def test_a_broken_line_costs_only_itself(saved, broken, position):
    lines = [b"{}", b"{}"]
    lines.insert(position, broken)
    rows = list(read_rows(saved(b"\n\n".join(lines))))
    assert [row.value for row in rows if not row.problem] == [{}, {}]
    with pytest.raises(ValueError, match=f"^line {2 * position + 1} is not"):
        rows[position].to(dict)


@pytest.mark.parametrize("layout", ["{}", "[{}]"])
def test_half_an_emoji_is_replaced_wherever_a_long_line_is_split(saved, monkeypatch, layout):
    path = saved(layout.format(r'"\ud83d\ude00 \ud83d\u0041 \uDE00 \\ud83d \\\ud83d"'))
    for block in range(1, 50):
        monkeypatch.setattr(inputs, "_BLOCK", block)
        assert read_all(path, str) == ["😀 \ufffdA \ufffd \\ud83d \\\ufffd"]


def test_a_long_line_is_an_array_wherever_it_is_split(saved, monkeypatch):
    path = saved('[{"code": "a[0]{b}"}]')
    for block in range(1, 25):
        monkeypatch.setattr(inputs, "_BLOCK", block)
        assert read_all(path, dict) == [{"code": "a[0]{b}"}]


@pytest.mark.parametrize("layout", ["{}", "[{}]"])
def test_numbers_read_the_same_in_every_layout(saved, layout):
    assert read_all(saved(layout.format("32.0")), int) == [32]
    [value] = read_all(saved(layout.format(f'{{"a": [0.1, {2**70}]}}')), dict)
    assert json.dumps(value) == f'{{"a": [0.1, {2**70}]}}'


@pytest.mark.parametrize("entry", [b"1e999", b'"\xe9"'])
def test_an_entry_that_cannot_be_read_costs_only_itself(saved, entry):
    assert [bool(row.problem) for row in read_rows(saved(b"[%b, 1]" % entry))] == [True, False]


def test_an_array_reads_the_same_wherever_it_is_split(saved, monkeypatch):
    for block in range(1, 30):
        monkeypatch.setattr(inputs, "_BLOCK", block)
        assert read_all(saved("[12.5e+1 ,\n 300,4 ] "), float) == [125, 300, 4]
        assert read_all(saved("[\n ]\n"), float) == []
        with pytest.raises(ConfigError, match="line 4 is not JSON"):
            read_all(saved("[\n1,\n2,\n]"), float)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("[\n{},\n{oops}\n]", "line 3 is not JSON"),
        ("[\n{},\n{}", "line 3 is not JSON"),
        (b'[\n{"a": "\xe9"}]', "entry 1 is not valid Unicode"),
        ("[{}] and more", "line 1 is not JSON"),
        pytest.param("[" * 50_000, "nested too deeply", id="deep"),
        ("{}\n{}".encode("utf-16")[:-1], "is not valid Unicode"),
        ("[{}, 7]", "entry 2: Expected `object`"),
        ("{}\n7", "line 2: Expected `object`"),
        (gzip.compress(b"{}", mtime=0), "not compressed"),
    ],
)
def test_a_fault_is_named_with_its_place(saved, content, complaint):
    with pytest.raises(ConfigError, match=complaint):
        read_all(saved(content), dict)


@pytest.mark.parametrize(("name", "complaint"), [("missing", "No such file"), (".", "a folder")])
def test_a_path_that_is_no_file(tmp_path, name, complaint):
    with pytest.raises(ConfigError, match=complaint):
        read_lines(tmp_path / name)


def test_lines_keep_their_endings_as_line_feeds(saved):
    assert read_lines(saved(" é\u2028 \r\n\r\nlast".encode("utf-16"))) == [
        " é\u2028 \n",
        "\n",
        "last",
    ]
    with pytest.raises(ConfigError, match="line 2 is not valid Unicode"):
        read_lines(saved("a\né".encode("latin-1")))
    with pytest.raises(ConfigError, match="is not valid Unicode"):
        read_lines(saved("你好\n".encode("utf-16-le")))  # Nothing tells it from ASCII but a NUL.
    with pytest.raises(ConfigError, match="line 2 is not valid Unicode"):
        read_lines(saved("a\n\x1a"))


@pytest.mark.parametrize("layout", ["{}", "[{}]"])
def test_a_large_file_is_never_in_memory_whole(saved, layout):
    separator = "\n" if layout == "{}" else ","
    path = saved(layout.format(separator.join([json.dumps({"text": "x" * 10_000})] * 3000)))
    tracemalloc.start()
    try:
        size = sum(1 for _ in read_rows(path))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (size, peak < path.stat().st_size / 3) == (3000, True)
