"""GET /usage and GET /history."""

import csv
import io
import math
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Annotated, Literal

from aiohttp import web
from msgspec import Struct
from msgspec.structs import astuple

from worker.coordinator.access.keys import KeyRules
from worker.coordinator.http.bodies import read_query
from worker.coordinator.http.errors import RefusalError
from worker.coordinator.http.gate import Gate
from worker.coordinator.http.usage.history import DAY, HOUR, History, Span, start_of
from worker.coordinator.http.usage.ledger import Ledger
from worker.coordinator.http.views import PRIVATE, json_response
from worker.coordinator.service import note

_DEFAULT_SECONDS = 7 * DAY
_LATEST = 2**40  # A later moment is the same to us, and infinity is in no period.
_FORMULA_STARTS = ("=", "+", "-", "@")  # A spreadsheet would run such a cell.


class PeriodOfUsage(Struct):
    start: Annotated[int, note("Of the hour, or of the day in UTC, in Unix time.")]
    key: Annotated[str, note("The key's name.")]
    model: Annotated[str, note("The id of the model that answered.")]
    requests: Annotated[int, note("Those that reached a worker, however they ended.")]
    prompt_tokens: Annotated[int, note("Of their prompts.")]
    completion_tokens: Annotated[int, note("Of their answers, whole or not.")]


class UsageList(Struct):
    data: Annotated[list[PeriodOfUsage], note("The key's own, or everyone's for an admin.")]


class _UsageQuery(Struct, forbid_unknown_fields=True):
    since: str = ""
    until: str = ""
    by: Literal["hour", "day"] = "hour"
    format: Literal["json", "csv"] | None = None


class _HistoryQuery(Struct, forbid_unknown_fields=True):
    span: Span = "hour"


def usage_routes(ledger: Ledger, history: History, gate: Gate) -> Iterator[web.RouteDef]:
    async def usage(request: web.Request, key: KeyRules) -> web.Response:
        query = read_query(request, _UsageQuery)
        step, until = DAY if query.by == "day" else HOUR, _moment("until", query.until, _LATEST)
        since = _moment("since", query.since, min(until, time.time()) - _DEFAULT_SECONDS)
        periods = await ledger.rows(start_of(step, since), math.ceil(until / step) * step, step)
        rows = [PeriodOfUsage(*row) for row in periods if key.is_admin or row.key == key.name]
        accepted = "csv" if "text/csv" in request.headers.get("Accept", "") else "json"
        if (query.format or accepted) == "csv":
            return web.Response(text=_as_csv(rows), content_type="text/csv", headers=PRIVATE)
        return json_response(UsageList(rows))

    async def charts(request: web.Request, key: KeyRules) -> web.Response:
        return json_response(await history.view(read_query(request, _HistoryQuery).span, key))

    yield web.get("/usage", gate.guard(usage))
    yield web.get("/history", gate.guard(charts))


def _moment(name: str, text: str, default: float) -> float:
    if not text:
        return default
    try:
        if text.replace(".", "", 1).isdecimal():
            return min(float(text), _LATEST)
        moment = datetime.fromisoformat(text)
    except ValueError:
        message = f"`{name}` must be Unix time, or like 2027-01-31 or 2027-01-31T08:00Z."
        raise RefusalError(400, "invalid_request", message, name) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _as_csv(rows: list[PeriodOfUsage]) -> str:
    writer = csv.writer(text := io.StringIO())
    writer.writerow(PeriodOfUsage.__struct_fields__)
    for start, key, model, *counts in map(astuple, rows):
        names = [f"'{name}" if name.startswith(_FORMULA_STARTS) else name for name in (key, model)]
        writer.writerow(
            [f"{datetime.fromtimestamp(start, UTC):%Y-%m-%dT%H:%M:%SZ}", *names, *counts]
        )
    return text.getvalue()
