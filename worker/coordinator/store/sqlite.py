"""The store as one SQLite file, which a thread of its own reads and writes."""

import asyncio
import functools
import os
import sqlite3
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from worker.coordinator.store.store import (
    EVENTS_PER_READ,
    EXPIRIES_PER_CALL,
    FORMAT,
    LEASE_SECONDS,
    TALLY_PERIODS,
    Limits,
    Step,
    StoredResponse,
    StoreError,
    Tally,
    Turn,
    UsageRow,
    later_format,
)

P = ParamSpec("P")
T = TypeVar("T")

FILE_NAME = "store.sqlite3"
_BUSY_SECONDS = 3  # It waits so long for another process's write.
_DAMAGED = "The store's file is damaged, and is left as it is. Move it away, and restart"
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS responses (
    id TEXT PRIMARY KEY, owner TEXT, created_at REAL, previous_id TEXT,
    input BLOB, output BLOB, body BLOB
);
CREATE INDEX IF NOT EXISTS responses_by_age ON responses (created_at);
CREATE TABLE IF NOT EXISTS sizes (owner TEXT PRIMARY KEY, bytes INTEGER);
CREATE TABLE IF NOT EXISTS jobs (id TEXT PRIMARY KEY, owner TEXT, runner TEXT, leased_until REAL);
CREATE TABLE IF NOT EXISTS journal (id TEXT, number INTEGER, data BLOB, PRIMARY KEY (id, number));
CREATE TABLE IF NOT EXISTS events (id TEXT, number INTEGER, data BLOB, PRIMARY KEY (id, number));
CREATE TABLE IF NOT EXISTS usage (
    hour INTEGER, key TEXT, model TEXT,
    requests INTEGER, prompt_tokens INTEGER, completion_tokens INTEGER,
    PRIMARY KEY (hour, key, model)
);
CREATE TABLE IF NOT EXISTS tallies (
    step INTEGER, start INTEGER, measure TEXT, subject TEXT, amount INTEGER,
    PRIMARY KEY (step, start, measure, subject)
);
CREATE TABLE IF NOT EXISTS drains (worker TEXT PRIMARY KEY);
PRAGMA user_version = {FORMAT};
COMMIT;
"""


def _in_thread(
    method: Callable[Concatenate["SqliteStore", P], T],
) -> Callable[Concatenate["SqliteStore", P], Coroutine[Any, Any, T]]:
    async def call(store: "SqliteStore", /, *args: P.args, **kwargs: P.kwargs) -> T:
        work = functools.partial(method, store, *args, **kwargs)
        return await asyncio.wrap_future(store._thread.submit(store._run, work))

    return call


class SqliteStore:
    """It opens on first use, and tries again after any failure but damage."""

    _db: sqlite3.Connection

    def __init__(self, folder: Path, limits: Limits) -> None:
        self._path = folder.absolute() / FILE_NAME
        self._limits = limits
        self._thread = ThreadPoolExecutor(1, "store")
        self._is_open = self._is_damaged = False

    @_in_thread
    def put(self, response: StoredResponse, first: Step | None = None) -> None:
        with self._transaction("IMMEDIATE"):
            self._db.execute("INSERT INTO responses VALUES (?, ?, ?, ?, ?, ?, ?)", response)
            self._grow(response.owner, response.size)
            if first:
                job = response.id, response.owner, first.runner, time.time() + LEASE_SECONDS
                self._db.execute("INSERT INTO jobs VALUES (?, ?, ?, ?)", job)
                self._write(response.id, response.owner, first)
                self._require_room("jobs", "SELECT owner, 1 AS amount FROM jobs", response.owner)
            self._require_space(response.owner)

    @_in_thread
    def get(self, response_id: str) -> StoredResponse | None:
        row = self._row("SELECT * FROM responses WHERE id = ?", response_id)
        return StoredResponse(*row) if row else None

    @_in_thread
    def chain(self, response_id: str) -> list[Turn] | None:
        query = "SELECT previous_id, created_at, input, output FROM responses WHERE id = ?"
        turns = []
        with self._transaction("DEFERRED"):
            while response_id:
                if not (row := self._row(query, response_id)):
                    return None
                response_id = row[0]
                turns.append(Turn(*row[1:]))
        return turns[::-1]

    @_in_thread
    def delete(self, response_id: str) -> None:
        self._erase([response_id])

    @_in_thread
    def expire(self, before: float) -> int:
        query = "SELECT id FROM responses WHERE created_at < ? LIMIT ?"
        if ids := self._column(query, before, EXPIRIES_PER_CALL):
            self._erase(ids)
        return len(ids)

    @_in_thread
    def claim(self, runner: str) -> list[str]:
        if not self._row("SELECT 1 FROM jobs"):
            return []
        with self._transaction("IMMEDIATE"):
            self._db.execute(
                "UPDATE jobs SET runner = :runner, leased_until = :now + :lease "
                "WHERE runner = :runner OR leased_until < :now",
                {"runner": runner, "now": time.time(), "lease": LEASE_SECONDS},
            )
            return self._column("SELECT id FROM jobs WHERE runner = ? ORDER BY rowid", runner)

    @_in_thread
    def seize(self, response_id: str, runner: str) -> None:
        lease = runner, time.time() + LEASE_SECONDS, response_id
        self._db.execute("UPDATE jobs SET runner = ?, leased_until = ? WHERE id = ?", lease)

    @_in_thread
    def release(self, runner: str) -> None:
        self._db.execute("UPDATE jobs SET runner = '', leased_until = 0 WHERE runner = ?", [runner])

    @_in_thread
    def journal(self, response_id: str) -> list[bytes]:
        return self._column("SELECT data FROM journal WHERE id = ? ORDER BY number", response_id)

    @_in_thread
    def append(self, response_id: str, step: Step) -> bool:
        query = "SELECT owner FROM jobs WHERE id = ? AND runner = ?"
        with self._transaction("IMMEDIATE"):
            job = self._row(query, response_id, step.runner)
            if not job or self._length("journal", response_id) != step.position:
                return False
            self._write(response_id, job[0], step)
            if not step.output:
                self._require_space(job[0])
        return True

    @_in_thread
    def events(self, response_id: str, start: int) -> list[bytes] | None:
        query = "SELECT data FROM events WHERE id = ? AND number >= ? ORDER BY number LIMIT ?"
        with self._transaction("DEFERRED"):
            events = self._column(query, response_id, start, EVENTS_PER_READ)
            if events or self._row("SELECT 1 FROM jobs WHERE id = ?", response_id):
                return events
        return None

    @_in_thread
    def add_usage(self, rows: Sequence[UsageRow]) -> None:
        with self._transaction("IMMEDIATE"):
            self._db.executemany(
                "INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (hour, key, model) "
                "DO UPDATE SET requests = requests + excluded.requests, "
                "prompt_tokens = prompt_tokens + excluded.prompt_tokens, "
                "completion_tokens = completion_tokens + excluded.completion_tokens",
                rows,
            )

    @_in_thread
    def usage(self, since: float, until: float) -> list[UsageRow]:
        query = "SELECT * FROM usage WHERE hour >= ? AND hour < ? ORDER BY hour, key, model"
        return [UsageRow(*row) for row in self._db.execute(query, (since, until))]

    @_in_thread
    def add_tallies(self, tallies: Sequence[Tally]) -> None:
        with self._transaction("IMMEDIATE"):
            self._db.executemany(
                "INSERT INTO tallies VALUES (?, ?, ?, ?, ?) "
                "ON CONFLICT (step, start, measure, subject) "
                "DO UPDATE SET amount = amount + excluded.amount",
                tallies,
            )
            steps = {tally.step for tally in tallies}
            oldest = [(step, time.time() - TALLY_PERIODS * step) for step in steps]
            self._db.executemany("DELETE FROM tallies WHERE step = ? AND start < ?", oldest)

    @_in_thread
    def tallies(self, step: int, first: int, last: int) -> list[Tally]:
        query = "SELECT * FROM tallies WHERE step = ? AND start BETWEEN ? AND ?"
        return [Tally(*row) for row in self._db.execute(query, (step, first, last))]

    @_in_thread
    def set_drained(self, worker_name: str, is_drained: bool) -> None:
        if is_drained:
            self._db.execute("INSERT OR IGNORE INTO drains VALUES (?)", [worker_name])
        else:
            self._db.execute("DELETE FROM drains WHERE worker = ?", [worker_name])

    @_in_thread
    def drained(self) -> set[str]:
        return set(self._column("SELECT worker FROM drains"))

    async def close(self) -> None:
        def close_file() -> None:
            if self._is_open and not self._is_damaged:  # Closing writes the log into the file.
                self._db.close()

        await asyncio.wrap_future(self._thread.submit(close_file))
        self._thread.shutdown()

    def _run(self, work: Callable[[], T]) -> T:
        try:
            if not (self._is_open or self._is_damaged):
                self._open()
            if not self._is_damaged:
                return work()
        except sqlite3.DatabaseError as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise StoreError(f"The store failed: {error}") from None
            self._is_damaged = True
        except OSError as error:
            raise StoreError(f"The store cannot be opened: {error.strerror}") from None
        raise StoreError(_DAMAGED)

    def _open(self) -> None:
        self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
        if not self._path.exists():  # SQLite gives its other files the same mode.
            os.close(os.open(self._path, os.O_CREAT | os.O_RDONLY, 0o600))
        with closing(sqlite3.connect(f"{self._path.as_uri()}?mode=ro", uri=True)) as reader:
            [version] = reader.execute("PRAGMA user_version").fetchone()
            if version > FORMAT:
                raise later_format(version)
            is_foreign = not version and reader.execute("SELECT 1 FROM sqlite_master").fetchall()
            if is_foreign or reader.execute("PRAGMA quick_check(1)").fetchall() != [("ok",)]:
                self._is_damaged = True
                return
        self._db = sqlite3.connect(self._path, _BUSY_SECONDS, isolation_level=None)
        try:
            self._db.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON"
            )
            if not version:
                self._db.executescript(_SCHEMA)
        except sqlite3.Error:
            self._db.close()
            raise
        self._is_open = True

    @contextmanager
    def _transaction(self, mode: str) -> Iterator[None]:
        self._db.execute(f"BEGIN {mode}")
        with self._db:
            yield

    def _row(self, query: str, *values: object) -> Any:
        return self._db.execute(f"{query} LIMIT 1", values).fetchone()

    def _column(self, query: str, *values: object) -> list[Any]:
        return [value for [value] in self._db.execute(query, values)]

    def _length(self, table: str, response_id: str) -> int:
        return self._row(f"SELECT max(number) + 1 FROM {table} WHERE id = ?", response_id)[0] or 0

    def _write(self, response_id: str, owner: str, step: Step) -> None:
        for table, values in (("journal", [step.entry]), ("events", step.events)):
            numbered = enumerate(values, self._length(table, response_id))
            rows = [(response_id, number, data) for number, data in numbered]
            self._db.executemany(f"INSERT INTO {table} VALUES (?, ?, ?)", rows)
        growth = len(step.entry) + sum(map(len, step.events))
        for column, data in (("body", step.body), ("output", step.output)):
            if data:
                query = f"SELECT length({column}) FROM responses WHERE id = ?"
                growth += len(data) - self._row(query, response_id)[0]
                query = f"UPDATE responses SET {column} = ? WHERE id = ?"
                self._db.execute(query, (data, response_id))
        if step.output:
            growth -= self._end_job(response_id)
        self._grow(owner, growth)

    def _erase(self, ids: list[str]) -> None:
        size = "length(input) + length(output) + length(body)"
        with self._transaction("IMMEDIATE"):
            for each in ids:
                if row := self._row(f"SELECT owner, {size} FROM responses WHERE id = ?", each):
                    self._db.execute("DELETE FROM responses WHERE id = ?", [each])
                    self._grow(row[0], -row[1] - self._end_job(each) - self._clear("events", each))
        self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()  # The log has copies.

    def _end_job(self, response_id: str) -> int:
        self._db.execute("DELETE FROM jobs WHERE id = ?", [response_id])
        return self._clear("journal", response_id)

    def _clear(self, table: str, response_id: str) -> int:
        """Returns the bytes that it frees."""
        [size] = self._row(f"SELECT total(length(data)) FROM {table} WHERE id = ?", response_id)
        self._db.execute(f"DELETE FROM {table} WHERE id = ?", [response_id])
        return int(size)

    def _grow(self, owner: str, size: int) -> None:
        self._db.execute(
            "INSERT INTO sizes VALUES (?, ?) "
            "ON CONFLICT (owner) DO UPDATE SET bytes = bytes + excluded.bytes",
            (owner, size),
        )

    def _require_space(self, owner: str) -> None:
        self._require_room("bytes", "SELECT owner, bytes AS amount FROM sizes", owner)

    def _require_room(self, unit: str, amounts: str, owner: str) -> None:
        """After the write, which the refusal rolls back."""
        query = f"SELECT total(amount * (owner = ?)), total(amount) FROM ({amounts})"
        for scope, amount in zip(("per_key", "in_all"), self._row(query, owner), strict=True):
            if amount > getattr(self._limits, f"{unit}_{scope}"):
                raise self._limits.refusal(f"{unit}_{scope}")
