"""Puts awkward values into any protobuf message."""

import math

from google.protobuf.descriptor import FieldDescriptor as Field

_TEXTS = ("", "a", "b", "disk", "host", "int8", "uint8", "free", "00", "local:", "\0", "../x")
_TEXTS += ("x" * 65, "\U0001f600" * 1024, "x" * 1025)
_FLOATS = (0.0, 1.0, -1.0, 0.5, 5e-324, 1e-300, 1e9, 1e300, math.inf, -math.inf, math.nan)
_BITS = {Field.CPPTYPE_UINT32: 32, Field.CPPTYPE_UINT64: 64}


def _value(dice, field):
    match field.cpp_type:
        case Field.CPPTYPE_STRING if field.type == Field.TYPE_BYTES:
            return dice.noise(dice.pick(0, 1, 4, 5, 32, 128, 129, 1024, 4096)).tobytes()
        case Field.CPPTYPE_STRING:
            return dice.pick(*_TEXTS)
        case Field.CPPTYPE_DOUBLE:
            return dice.pick(*_FLOATS)
        case Field.CPPTYPE_BOOL:
            return not dice.one_in(4)
        case Field.CPPTYPE_ENUM:
            return dice.below(6)
        case Field.CPPTYPE_INT64:
            return dice.signed()
    return dice.unsigned(_BITS[field.cpp_type])


def bend(dice, message):
    """Change one field, at any depth."""
    if not (fields := message.DESCRIPTOR.fields):
        return
    field = dice.pick(*fields)
    held = getattr(message, field.name)
    if dice.one_in(12):
        message.ClearField(field.name)
    elif field.message_type and field.message_type.GetOptions().map_entry:
        key, value = field.message_type.fields
        if value.message_type:
            bend(dice, held[_value(dice, key)])
        else:
            held[_value(dice, key)] = _value(dice, value)
    elif field.is_repeated and held and dice.one_in(3):
        held.extend([held[dice.below(len(held))]] * dice.pick(1, 2, 300))
    elif field.is_repeated and field.message_type:
        bend(dice, held[dice.below(len(held))] if held and dice.one_in(2) else held.add())
    elif field.is_repeated:
        held.append(_value(dice, field))
    elif field.message_type:
        bend(dice, held)
    else:
        setattr(message, field.name, _value(dice, field))
