"""What a tool's JSON schema says of one parameter, for the syntax whose values carry no type."""

from typing import Any

from cudarun.text.schema_parts import resolve

_MAX_SCHEMAS = 64  # that are followed for one parameter; references may form a circle
_JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def json_type(value: object) -> str:
    return _JSON_TYPES[type(value)]


def property_schema(parameters: Any, key: str) -> Any:
    match parameters:
        case {"$ref": str(reference)} if "properties" not in parameters:  # a recursive pydantic class
            parameters = resolve(reference, parameters)
    match parameters:
        case {"properties": dict(properties)} if key in properties:
            return properties[key]
        case {"additionalProperties": schema}:
            return schema
    return None


def json_types(schema: Any, root: Any) -> set[str]:
    """The types that a schema names, through its unions and its references into `root`."""
    types: set[str] = set()
    pending = [schema]
    for _ in range(_MAX_SCHEMAS):
        match pending.pop() if pending else None:
            case {"type": str(name)}:
                types.add(name)
            case {"type": list(names)}:
                types.update(name for name in names[:_MAX_SCHEMAS] if isinstance(name, str))
            case {"const": value}:
                types.add(json_type(value))
            case {"enum": list(values)}:
                types.update(map(json_type, values[:_MAX_SCHEMAS]))
            case {"$ref": str(reference)}:
                pending.append(resolve(reference, root))
            case {"anyOf": list(options)} | {"oneOf": list(options)} | {"allOf": list(options)}:
                pending += options[:_MAX_SCHEMAS]
    return types
