"""The OpenAPI document. Its schemas come from the types that read and write the bodies."""

import re
from typing import Any, NamedTuple

import msgspec

from worker.coordinator.frontends import glossary
from worker.coordinator.frontends.endpoints import ENDPOINTS, Endpoint
from worker.coordinator.frontends.openai_common import ErrorResponse, ModelCard, ModelCardList
from worker.coordinator.frontends.responses.items import DeletedResponse, ItemList
from worker.coordinator.frontends.responses.shapes import ResponseBody, ResponseEvent
from worker.coordinator.http.usage.history import HistoryView
from worker.coordinator.http.usage.routes import UsageList
from worker.coordinator.http.views import DrainState, StatusView

_JSON, _EVENTS, _TEXT = "application/json", "text/event-stream", "text/plain"


class _Operation(NamedTuple):
    summary: str
    returns: dict[str, Any]  # Types, by media type.
    takes: Any = None
    error: Any = ErrorResponse
    needs_key: bool = True
    example: dict[str, Any] | None = None


def _operation(endpoint: Endpoint) -> _Operation:
    returns = {_JSON: endpoint.returns} | ({_EVENTS: endpoint.streams} if endpoint.streams else {})
    error = endpoint.frontend.error_type
    return _Operation(endpoint.summary, returns, endpoint.takes, error, example=endpoint.example)


_OPERATIONS = {f"POST {endpoint.paths[0]}": _operation(endpoint) for endpoint in ENDPOINTS} | {
    "GET /v1/responses/{id}": _Operation(
        "A stored response. `stream=true` gives a background one's events, or with "
        "`starting_after` those after that number.",
        {_JSON: ResponseBody, _EVENTS: ResponseEvent},
    ),
    "DELETE /v1/responses/{id}": _Operation("Delete a stored response.", {_JSON: DeletedResponse}),
    "POST /v1/responses/{id}/cancel": _Operation(
        "Stop a background response.", {_JSON: ResponseBody}
    ),
    "GET /v1/responses/{id}/input_items": _Operation(
        "The conversation that a stored response answers. Takes `limit`, `order` and `after`.",
        {_JSON: ItemList},
    ),
    "GET /v1/models": _Operation("The models that have a worker now.", {_JSON: ModelCardList}),
    "GET /v1/models/{model}": _Operation("One of those models.", {_JSON: ModelCard}),
    "GET /status": _Operation("What the status page shows.", {_JSON: StatusView}),
    "GET /usage": _Operation(
        "Requests and tokens by period, key and model. Takes `since`, `until`, `by` and `format`.",
        {_JSON: UsageList, "text/csv": str},
    ),
    "GET /history": _Operation(
        "The status page's charts. `span` is `hour`, `day` or `week`.", {_JSON: HistoryView}
    ),
    "POST /admin/workers/{name}/drain": _Operation(
        "Give a worker no new jobs. For admin keys.", {_JSON: DrainState}
    ),
    "POST /admin/workers/{name}/resume": _Operation(
        "Give a drained worker jobs again. For admin keys.", {_JSON: DrainState}
    ),
    "GET /health": _Operation(
        "200 while the process runs.", {_JSON: dict[str, str]}, needs_key=False
    ),
    "GET /healthz": _Operation("The same, as text.", {_TEXT: str}, needs_key=False),
    "GET /readyz": _Operation("200, or 503 while draining.", {_TEXT: str}, needs_key=False),
    "GET /metrics": _Operation("Prometheus metrics.", {_TEXT: str}, needs_key=False),
}


def document() -> dict[str, Any]:
    types: list[Any] = []
    for operation in _OPERATIONS.values():
        types += filter(None, [operation.error, operation.takes, *operation.returns.values()])
    references, components = msgspec.json.schema_components(
        types, ref_template="#/components/schemas/{name}"
    )
    glossary.describe(components)
    schemas = dict(zip(types, references, strict=True))
    paths: dict[str, dict[str, Any]] = {}
    for route, operation in _OPERATIONS.items():
        method, path = route.split()
        paths.setdefault(path, {})[method.lower()] = _details(path, operation, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Inference Worker coordinator", "version": "1"},
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {
                "clientKey": {"type": "http", "scheme": "bearer"},
                "apiKeyHeader": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            },
        },
    }


def _details(path: str, operation: _Operation, schemas: dict[Any, Any]) -> dict[str, Any]:
    def content(types: dict[str, Any]) -> dict[str, Any]:
        return {"content": {media: {"schema": schemas[shape]} for media, shape in types.items()}}

    outcomes = {"200": {"description": "Success", **content(operation.returns)}}
    details: dict[str, Any] = {"summary": operation.summary, "responses": outcomes}
    if operation.needs_key:
        outcomes["default"] = {"description": "An error", **content({_JSON: operation.error})}
        details["security"] = [{"clientKey": []}, {"apiKeyHeader": []}]
    for name in re.findall(r"\{(\w+)\}", path):
        parameter = {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        details.setdefault("parameters", []).append(parameter)
    if operation.takes:
        body = {"schema": schemas[operation.takes], "example": operation.example}
        details["requestBody"] = {"required": True, "content": {_JSON: body}}
    return details
