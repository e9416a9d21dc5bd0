"""The check of an answer against `response_format`, for both lanes."""

from worker.text.output import schemas


class JsonFormat:
    """A server may take a schema and ignore it, so this checks."""

    def __init__(self, schema: schemas.Schema, checker: schemas.Checker) -> None:
        """Raises JobError for a schema that is too costly."""
        self.schema, self._checker = schema, checker
        self._is_checkable = checker.problem(schema, "response_format") is None

    def fits(self, text: str, by_grammar: bool = True) -> bool:
        if self._is_checkable:
            return bool(self._checker.fits(self.schema, text, "response_format"))
        return by_grammar and schemas.is_json(text)  # Only the grammar can vouch for it.
