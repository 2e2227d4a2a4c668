"""Extracting a question's noun phrases, which are the text queries of an open-set detector."""

import functools
import itertools
import re

from detinfuse.data.inflection import singularize_word

MAX_PHRASES = 32
MAX_QUESTION_LENGTH = 4000
DETERMINERS = {"a", "an", "the", "any", "this", "that", "these", "those", "many", "his", "her", "their", "its", "each"}
AUXILIARY_VERBS = {"is", "are", "was", "were", "has", "have"}
# Nouns that are common in questions but name no detectable object.
STOP_NOUNS = """
    image picture photo photograph scene color colour side left right top bottom middle front back background
    foreground kind type number name word text brand shape size part thing object item answer question time day
    place location position total amount material
""".split()
# Adjectives that do not describe an object's appearance.
STOP_ADJECTIVES = {"many", "much", "other", "same", "total", "left", "right", "more", "most", "visible"}


@functools.lru_cache(maxsize=4096)
def extract_noun_phrases(question: str) -> tuple[str, ...]:
    """Return the sorted, distinct sequences of adjectives and nouns that end in a noun, with that noun singularized."""
    phrases = []
    for is_phrase, group in itertools.groupby(_get_tagged_words(question), key=lambda pair: _is_phrase_word(*pair)):
        if not is_phrase:
            continue
        tagged_words = list(group)
        while tagged_words and not tagged_words[-1][1].startswith("NN"):
            tagged_words.pop()
        if not tagged_words:
            continue
        head_noun, head_tag = tagged_words.pop()
        if head_tag.endswith("S"):
            head_noun = singularize_word(head_noun)
        if head_noun not in STOP_NOUNS:
            phrases.append(" ".join([*(word for word, _ in tagged_words), head_noun]))
    return tuple(sorted(list(dict.fromkeys(phrases))[:MAX_PHRASES]))


def _get_tagged_words(question: str) -> list[tuple[str, str]]:
    """Return each lowercase word of `question` with its Penn Treebank part-of-speech tag."""
    from textblob.en import tag as tag_text

    text = re.sub(r"[^\w\s,'-]", " , ", question[:MAX_QUESTION_LENGTH])
    tagged_words = [(word.lower(), tag) for word, tag in tag_text(text)]
    for index, (word, tag) in enumerate(tagged_words):
        previous_word = tagged_words[index - 1][0] if index else ""
        next_tag = tagged_words[index + 1][1] if index + 1 < len(tagged_words) else ""
        # The tagger mislabels the nouns in "a bear", "the sink" and "an orange" as verbs or adjectives.
        must_be_noun = previous_word in DETERMINERS and not next_tag.startswith(("NN", "JJ"))
        if must_be_noun and tag.startswith(("VB", "JJ")) and word not in AUXILIARY_VERBS:
            tagged_words[index] = (word, "NN")
    return tagged_words


def _is_phrase_word(word: str, tag: str) -> bool:
    return word[:1].isalpha() and (tag.startswith("NN") or (tag == "JJ" and word not in STOP_ADJECTIVES))
