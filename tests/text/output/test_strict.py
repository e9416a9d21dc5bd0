import pytest

from worker.protocol.job import JobError
from worker.text.output.strict import StrictSchema


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "integer"}, 2.0, True),
        ({"type": ["string", "null"]}, None, 1),
        ({"enum": [1, "a"]}, 1, True),
        ({"const": "a", "description": "A."}, "a", "b"),
        ({"anyOf": [{"type": "null"}, {"maximum": 3}]}, 3, 4),
        ({"allOf": [{"exclusiveMinimum": 0}, {"multipleOf": 0.1}]}, 0.3, 0.35),
        ({"minLength": 2}, 1, "a"),
        ({"items": {"type": "number"}}, [1], [1, "2"]),
        ({"maxItems": 1}, [1], [1, 2]),
        ({"required": ["a"]}, {"a": None}, {}),
        (
            {"properties": {"pattern": True}, "additionalProperties": False},
            {"pattern": 1},
            {"b": 1},
        ),
        ({"$ref": "#/$defs/a~1b"}, None, 0),
        ({"$ref": "#"}, {"x": {}}, {"x": {"x": 1}}),
    ],
)
def test_each_keyword(schema, good, bad):
    definitions = {"a/b": {"type": "null"}}
    strict = StrictSchema({"type": "object", "properties": {"x": schema}, "$defs": definitions})
    assert (strict.allows({"x": good}), strict.allows({"x": bad})) == (True, False)


@pytest.mark.parametrize(
    "schema",
    [
        {"pattern": "a+"},
        {"format": "date"},
        {"type": "text"},
        {"type": [[]]},
        {"required": [[]]},
        {"minimum": "1"},
        {"multipleOf": 0},
        {"$ref": "other.json"},
        {"$ref": "#/nowhere"},
    ],
    ids=str,
)
def test_what_cannot_be_checked_is_refused_by_name(schema):
    with pytest.raises(JobError) as refusal:
        StrictSchema({"$ref": "#/$defs/a", "$defs": {"a": {"items": schema}}})
    assert f"whose {next(iter(schema))} " in str(refusal.value)


def test_references_that_branch_and_loop_end():
    levels = {
        f"{n}": {"anyOf": [{"$ref": f"#/$defs/{(n + 1) % 60}"} for _ in "ab"]} for n in range(60)
    }
    assert not StrictSchema({"$ref": "#/$defs/0", "$defs": levels}).allows({})
