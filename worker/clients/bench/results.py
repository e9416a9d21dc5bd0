"""The `--out` file: which of its rows a run may take over, and which it must measure again."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from worker.clients.bench.items import Item
from worker.clients.bench.measurements import Measurement
from worker.clients.journal import Journal, Origin, exclusive
from worker.clients.terminal import remark

Results = Journal[Measurement]


@contextmanager
def open_results(path: Path, settings: dict[str, Any], items: list[Item]) -> Iterator[Results]:
    """Raises ExitError if the stored rows come from other settings or other questions."""
    with exclusive(path), closing(Journal(path, Measurement)) as results:
        if measured := {row.item_id for row in results if not row.is_error}:
            # Items may be added, and one without a row may be mended.
            bound = [item for item in items if item.item_id in measured]
            Origin(path, settings | _digests(bound)).refuse_changes()
        else:
            results.keep_only(lambda _: False)  # Errors alone, as after a misspelt --model.
        Origin(path, settings | _digests(items)).store()
        results.mend()
        try:
            yield results
        except KeyboardInterrupt:
            remark(f"Stopped. Run it again to resume {path}.")
            raise


def resume(results: Results, items: list[Item], tag: int | None) -> list[Measurement]:
    """The step's stored rows. Its errors leave the file, because their items run again."""
    ids = {item.item_id for item in items}

    def belongs(row: Measurement) -> bool:
        return row.item_id in ids and row.concurrency == tag

    stored = list(filter(belongs, results))
    if kept := [row for row in stored if not row.is_error]:
        remark(f"Taken from {results.path}, and not measured again: {len(kept)} of {len(ids)}")
    if errors := len(stored) - len(kept):
        remark(f"Measuring again the items that failed before: {errors}")
        results.keep_only(lambda row: not (row.is_error and belongs(row)))
    return kept


def _digests(items: list[Item]) -> dict[str, str]:
    return {f"item {item.item_id!r}": item.digest for item in items}
