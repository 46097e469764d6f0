"""A value as a CSV file holds it."""


def cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        return value
    text = value.replace("\r", " ")
    # A spreadsheet would run it as a formula. A negative number is harmless.
    formula = text.lstrip().startswith(("=", "+", "-", "@")) and not text[1:].isdecimal()
    return f"'{text}" if formula else text
