"""Comparison keys for names that ignore letter case and Unicode normalization form."""

import unicodedata


def fold_name(name: str) -> str:
    """Return the Unicode canonical caseless form of `name`, in NFC."""
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", name).casefold())


def get_class_key(name: str) -> str:
    """Return a key that is equal for class names that differ only in letter case, whitespace or normalization form."""
    return " ".join(fold_name(name).split())
