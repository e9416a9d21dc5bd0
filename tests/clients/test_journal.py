import pytest

from worker.clients.journal import Journal, exclusive
from worker.runtime.exits import ConfigError, ExitError

RECORDS = [{"n": 1, "text": 'é\n\u2028"}'}, {"n": 22, "nested": {"list": [{}]}}]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "journal.jsonl"


def append(path, *records):
    journal = Journal(path, dict)
    for record in records:
        journal.append(record)
    journal.close()


def test_a_cut_at_any_byte_costs_only_the_torn_record(path):
    append(path, *RECORDS)
    whole = path.read_bytes()
    for cut in range(len(whole) + 1):
        path.write_bytes(whole[:cut])
        append(path, {"n": 3})
        intact = whole[: cut + 1].count(b"\n")  # A record is whole without its line feed.
        assert list(Journal(path, dict)) == [*RECORDS[:intact], {"n": 3}]


@pytest.mark.parametrize("tail", [b"\0\0\0", b'{"n": \0\0'])
def test_the_zeros_of_a_power_cut_are_a_torn_line(path, tail):
    path.write_bytes(b'{"n": 1}\n' + tail)
    append(path, {"n": 2})
    assert path.read_bytes() == b'{"n": 1}\n{"n": 2}\n'


@pytest.mark.parametrize(
    "content", [b'{}\n{"n": \n{}\n', b"{}\nnotes", b"{}\n[1]", b'{}\n{"n": 1}x']
)
def test_other_damage_is_refused_and_left_as_it_is(path, content):
    path.write_bytes(content)
    with pytest.raises(ConfigError, match="line 2"):
        append(path, {})
    assert path.read_bytes() == content


def test_a_journal_that_an_editor_saved_is_read(path):
    path.write_bytes(b'\xef\xbb\xbf{"n": 1}\r\n\r\n{"n": 2}')
    append(path, {"n": 3})
    assert [record["n"] for record in Journal(path, dict)] == [1, 2, 3]


def test_records_are_dropped_all_or_none(path):
    def interrupted(record):
        if record["n"] == 22:
            raise KeyboardInterrupt
        return False

    append(path, *RECORDS)
    journal = Journal(path, dict)
    with pytest.raises(KeyboardInterrupt):
        journal.keep_only(interrupted)
    assert (list(journal), list(path.parent.iterdir())) == (RECORDS, [path])
    journal.keep_only(lambda record: record["n"] == 22)
    assert list(journal) == RECORDS[1:]


def test_the_lock_holds_under_any_name_of_the_file(path):
    link = path.with_name("link")
    link.symlink_to(path)
    with exclusive(path), pytest.raises(ExitError, match="Another run"), exclusive(link):
        pass
