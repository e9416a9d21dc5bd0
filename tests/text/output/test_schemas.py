import pytest

from worker.text.output.schemas import call_schema, typed_arguments, validator


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "integer"}, 2.0, True),
        ({"type": ["string", "null"]}, None, 1),
        ({"enum": [1, "a"]}, 1, True),
        ({"const": "a", "description": "A."}, "a", "b"),
        ({"anyOf": [{"type": "null"}, {"maximum": 3}]}, 3, 4),
        ({"allOf": [{"exclusiveMinimum": 0}, {"multipleOf": 0.1}]}, 0.3, 0.35),
        ({"format": "date"}, "2026-03-01", "March"),
        ({"pattern": "^(?!-)[a-z-]+$"}, "a-b", "-a"),
        ({"pattern": "^(a+)+$"}, "aa", "a" * 200 + "!"),
        ({"pattern": "^(?=a)(a|aa)+\\1$"}, "aa", "a" * 200 + "!"),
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
    fits = validator({"type": "object", "properties": {"x": schema}, "$defs": definitions})
    assert (fits({"x": good}), fits({"x": bad})) == (True, False)


@pytest.mark.parametrize(
    "schema, cause",
    [
        ({"type": "text"}, "text"),
        ({"pattern": "("}, "regex"),
        ({"$ref": "#/nowhere"}, "nowhere"),
    ],
)
def test_what_cannot_be_checked_is_refused_with_the_cause(schema, cause):
    with pytest.raises(ValueError, match=cause):
        validator(schema)


def test_a_reference_is_never_fetched(tmp_path):
    (file := tmp_path / "schema.json").write_text("{}")
    with pytest.raises(ValueError, match=file.stem):
        validator({"$ref": file.as_uri()})


def test_references_that_branch_end():
    levels = {f"{n}": {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)}
    assert not validator({"$ref": "#/$defs/0", "$defs": levels | {"60": {"type": "null"}}})({})


@pytest.mark.parametrize(
    "schema, text, value",
    [
        ({"type": "string"}, " 3 ", " 3 "),
        ({"type": "string"}, "null", "null"),
        ({"type": ["integer", "string"]}, "007", "007"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": [1, 2]}, "1", 1),
        ({"enum": ["auto", 1]}, "1", 1),
        ({"anyOf": [{"type": "string", "const": "all"}, {"type": "integer"}]}, "25", 25),
        ({"anyOf": [{"type": "string", "const": "all"}, {"type": "integer"}]}, "all", "all"),
        ({"anyOf": [{"type": "string", "enum": ["0"]}, {"type": "integer"}]}, "0", "0"),
        ({"anyOf": [{"type": "string", "pattern": "%$"}, {"type": "number"}]}, "0.5", 0.5),
        ({"anyOf": [{"enum": ["auto"]}, {"type": "boolean"}]}, "True", True),
        ({"anyOf": [{"enum": ["auto"]}, {"type": "boolean"}]}, "7", "7"),
        ({"type": "boolean"}, "True", True),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "integer"}, "many", "many"),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"$ref": "#/$defs/point"}, '{"x": 1}', {"x": 1}),
        ({"$ref": "#/$defs/code"}, "12", "12"),
        ({"description": "Anything."}, "[1]", [1]),
        (None, "12", "12"),
    ],
)
def test_a_value_written_as_text_gets_the_type_of_its_schema(schema, text, value):
    definitions = {"point": {"type": "object"}, "code": {"type": "string"}}
    parameters = {"properties": {"x": schema} if schema else {}, "$defs": definitions}
    typed = typed_arguments({"x": text}, parameters)["x"]
    assert (typed, type(typed)) == (value, type(value))


def test_a_call_schema_keeps_each_tools_references_apart():
    def tool(kind):
        properties = {"x": {"$ref": "#/$defs/X"}, "again": {"$ref": "#"}}
        return {"type": "object", "properties": properties, "$defs": {"X": {"type": kind}}}

    fits = validator(call_schema({"a": tool("string"), "b": tool("integer")}, "arguments"))
    assert fits({"name": "a", "arguments": {"x": "1", "again": {"x": "2"}}})
    assert fits({"name": "b", "arguments": {"x": 1}})
    assert not fits({"name": "b", "arguments": {"again": {"x": "2"}}})
    assert not fits({"name": "c", "arguments": {}})
