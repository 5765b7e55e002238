"""The command line's table of request fields agrees with the schema that the allocator publishes."""

import pytest

from promalloc.cli.main import main
from promalloc.cli.request.fields import ALIASES, FIELDS, FieldType

JSON_TYPES = {
    FieldType.TEXT: "string",
    FieldType.NUMBER: "number",
    FieldType.INTEGER: "integer",
    FieldType.GPUS: "number",
    FieldType.BOOLEAN: "boolean",
    FieldType.LABELS: "object",
    FieldType.OBJECT: "object",
}


class Schema:
    def __init__(self, api):
        self.api = api

    def fields(self, path):
        body = self.api["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        return next(self.forms(body))["properties"]

    def forms(self, schema):
        """Yields each alternative that a schema allows, with references resolved."""
        if "$ref" in schema:
            yield from self.forms(self.api["components"]["schemas"][schema["$ref"].rpartition("/")[2]])
        elif "anyOf" in schema:
            yield from (form for each in schema["anyOf"] for form in self.forms(each))
        else:
            yield schema

    def all_fields(self, schema):
        """Yields the name and schema of each field, in nested objects and lists of them too."""
        for form in self.forms(schema):
            if "items" in form:
                yield from self.all_fields(form["items"])
            for name, field in form.get("properties", {}).items():
                yield name, field
                yield from self.all_fields(field)


@pytest.fixture
def schema(cluster):
    return Schema(cluster.get("/openapi.json"))


def test_the_table_has_exactly_the_fields_of_allocate(schema):
    fields = schema.fields("/allocate")
    assert {name for name, _ in schema.all_fields({"properties": fields})} == set(FIELDS)
    assert set(fields) <= {option.name for option in main.get_command(None, "allocate").params}
    assert not set(ALIASES) & set(FIELDS)


def test_each_field_has_a_type_that_the_allocator_takes(schema):
    for name, definition in schema.all_fields({"properties": schema.fields("/allocate")}):
        field, types = FIELDS[name], {form.get("type") for form in schema.forms(definition)}
        assert JSON_TYPES[field.type] in types, name
        assert ("array" in types) == (field.repeatable and field.type is not FieldType.LABELS), name
        assert ("object" in types) == (field.may_be_object or JSON_TYPES[field.type] == "object"), name


def test_adopt_has_a_flag_for_each_of_its_fields(schema):
    options = {option.name for option in main.get_command(None, "adopt").params}
    assert options - {*ALIASES, "url", "as_json"} | {"nodes"} == set(schema.fields("/adopt"))
