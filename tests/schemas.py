"""Varied JSON Schemas, each with something to ask for."""


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def array(items, least=0, most=4):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


TEXT, SHORT, FLAG = {"type": "string"}, {"type": "string", "maxLength": 12}, {"type": "boolean"}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = {
    "a person": record(name=TEXT, age={"type": "integer", "minimum": 0, "maximum": 120}),
    "a colour": {"enum": ["red", "green", "blue", None, 3]},
    "whether water is wet": FLAG,
    "a temperature": record(celsius={"type": "number", "exclusiveMinimum": -90, "maximum": 60.5}),
    "a multiple of five": {"type": "integer", "multipleOf": 5, "minimum": -100, "maximum": 100},
    "some fruits": array(SHORT, 2),
    "a matrix": array(array(DIGIT, 2, 2), 2, 3),
    "a city and its size": {"type": "array", "prefixItems": [SHORT, DIGIT], "items": False, "minItems": 2},
    "a shop": record(name=SHORT, address=record(street=TEXT, place=record(city=SHORT, capital=FLAG))),
    "a line between two points": record(a={"$ref": "#/$defs/point"}, b={"$ref": "#/$defs/point"})
    | {"$defs": {"point": record(x=DIGIT, y=DIGIT)}},
    "a linked list": record(value=DIGIT, next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
    "a shape": {"oneOf": [record(kind={"const": "circle"}, radius=DIGIT), record(kind={"const": "box"}, side=DIGIT)]},
    "an id": record(id={"anyOf": [DIGIT, {"type": "string", "pattern": "^[a-f]{4}$"}]}),
    "a nickname": record(nickname={"type": ["string", "null"], "minLength": 2, "maxLength": 10}),
    "a pet": {"allOf": [record(name=SHORT), record(legs=DIGIT)]},
    "a city in Japan": record(都市={"enum": ["東京", "大阪", "京都"]}, größe={"enum": ["klein", "groß"]}),
    "a mood": record(mood={"enum": ["😀", "😢", "🤔"]}, café={"const": "naïve"}),
    "a day": record(day={"type": "string", "format": "date"}),
    "a post code": {"type": "string", "pattern": "^[A-Z]{2}[0-9]{1,2} [0-9][A-Z]{2}$"},
    "a book": record(title=SHORT) | {"properties": {"title": SHORT, "pages": DIGIT, "read": FLAG}},
    "scores by name": {"type": "object", "additionalProperties": DIGIT, "maxProperties": 3},
    "a to-do list": record(tasks=array(record(task=SHORT, done=FLAG), 1, 3)),
    "odd names": record(**{'a "b"': DIGIT, "c\\d\n": FLAG, "": {"type": "null"}}),
    "anything about dogs": {"type": "object"},
}
