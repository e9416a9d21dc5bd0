"""The known call formats, in one file for each syntax. docs/families.md shows how to add one."""

from worker.text.families.formats import gemma, harmony, json_objects, named_json, pythonic, tags

# Where two fit a model equally well, the first is taken.
CALL_FORMATS = {
    call_format.name: call_format
    for module in (json_objects, named_json, tags, gemma, pythonic, harmony)
    for call_format in module.FORMATS
}
