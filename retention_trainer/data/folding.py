"""The form of a text in which spaces, letter case and end punctuation make no difference."""

import re
import unicodedata

import regex

_BETWEEN_DIGITS = re.compile(r"\s(?<=\d\s)\s*(?=\d)")  # A pattern that opens with a lookbehind is slow.
_END_PUNCTUATION = regex.compile(r"(?r)\p{Terminal_Punctuation}*")  # (?r) matches backwards from the end.
#: Unicode calls these other forms of a plain character, but 2³ is not 23.
_MEANINGFUL_FORMS = ("<super>", "<sub>", "<fraction>")


class _PlainForms(dict[int, str]):
    """A table for `str.translate` that undoes full-width forms and ligatures, and removes what cannot be seen."""

    def __missing__(self, code: int) -> str:
        plain = character = chr(code)
        if unicodedata.category(character) == "Cf":
            plain = ""
        elif not unicodedata.decomposition(character).startswith(_MEANINGFUL_FORMS):
            plain = unicodedata.normalize("NFKD", character)
        self[code] = plain
        return plain


_PLAIN_FORMS = _PlainForms()


def folded(text: str) -> str:
    return without_end_punctuation(squeezed(text))


def squeezed(text: str) -> str:
    """Remove letter case and white space. A gap between two digits stays, as "1 2" is not "12"."""
    if text.isascii():
        text = text.lower()
    else:
        # Going through capitals, and dropping the dot, brings Turkish's two kinds of i together.
        text = text.translate(_PLAIN_FORMS).upper().casefold().replace("i\u0307", "i")
        text = unicodedata.normalize("NFD", text)
    return " ".join("".join(part.split()) for part in _BETWEEN_DIGITS.split(text))


def without_end_punctuation(text: str) -> str:
    """Remove the marks that close the last sentence. In a text with no letter or digit they are content, and stay."""
    if not any(map(str.isalnum, text)):
        return text
    # Spanish opens a sentence with the mark that ends it.
    return text[: _END_PUNCTUATION.match(text).start()].replace("¿", "").replace("¡", "")
