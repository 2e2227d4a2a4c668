"""Finds which of a detector's classes a question mentions."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from detinfuse.data.inflection import pluralize_name, to_countable_name, to_readable_name
from detinfuse.models.evidence.class_aliases import RELATED_WORDS, SYNONYMS, WORDS_FOR_ALL_CLASSES
from detinfuse.models.evidence.words import get_template_words, normalize_word, split_clauses, split_words
from detinfuse.utils.case_folding import get_class_key

MAX_MENTIONS = 6
_PRONOUNS = frozenset("it its them they their those these ones".split())
# Words that introduce a noun: any noun, or only a plural one.
_BEFORE_NOUN = frozenset("a an any".split())
_BEFORE_PLURAL_NOUN = frozenset("many the of and about for now".split())

Words = tuple[str, ...]
# Each group's name with its class names, in a form that can be a cache key.
ClassGroups = tuple[tuple[str, tuple[str, ...]], ...]


class Mention(NamedTuple):
    """A class or a group of classes in a question.

    Args:
        name: The singular name under which evidence reports it.
        labels: The detector's labels that it stands for.
    """

    name: str
    labels: frozenset[str]


def _normalize_name(name: str) -> Words:
    return tuple(map(normalize_word, split_words(name)))


class ClassVocabulary:
    """The names, synonyms and groups of a detector's classes.

    Attributes:
        classes: A mention for each class, sorted by name.
        all_classes: The mention of every class together.
    """

    def __init__(self, labels: frozenset[str], class_groups: ClassGroups = ()) -> None:
        labels_by_name = defaultdict(set)
        for label in labels:
            labels_by_name[to_readable_name(label)].add(label)
        self.classes = [
            Mention(to_countable_name(name), frozenset(labels_by_name[name])) for name in sorted(labels_by_name)
        ]
        self.all_classes = Mention("object", labels)
        self._classes_by_key = dict(zip(map(get_class_key, sorted(labels_by_name)), self.classes, strict=True))

        # A class's name overrides a group, which overrides a synonym, which overrides a related word.
        exact_names = self._find_synonyms()
        for group_name, class_names in class_groups:
            exact_names |= self._build_groups([to_readable_name(group_name)], class_names)
        exact_names |= self._classes_by_key
        related_names: dict[str, Mention] = {}
        for class_list, words in RELATED_WORDS.items():
            related_names |= self._build_groups(words.split(), class_list.split(", "))
        self._by_singular = {
            form: mention for name, mention in exact_names.items() for form in (name, to_countable_name(name))
        }
        self._by_plural = {get_class_key(pluralize_name(form)): mention for form, mention in self._by_singular.items()}
        self._by_plural |= {get_class_key(pluralize_name(mention.name)): mention for mention in self.classes}
        self._by_words = {_normalize_name(name): mention for name, mention in (related_names | exact_names).items()}
        self._by_words |= {_normalize_name(pluralize_name(mention.name)): mention for mention in self.classes}
        self._max_name_length = max(map(len, self._by_words), default=0)

        self._classes_by_word = defaultdict[str, set[Mention]](set)
        self._last_words: set[str] = set()
        for name, mention in self._classes_by_key.items():
            name_words = _normalize_name(name)
            self._last_words.update(name_words[-1:])
            for word in name_words:
                self._classes_by_word[word].add(mention)

    def _find_synonyms(self) -> dict[str, Mention]:
        by_canonical_name = {SYNONYMS.get(name, name): mention for name, mention in self._classes_by_key.items()}
        synonyms = {alias: by_canonical_name[name] for alias, name in SYNONYMS.items() if name in by_canonical_name}
        return by_canonical_name | synonyms

    def _build_groups(self, group_names: Iterable[str], class_names: Iterable[str]) -> dict[str, Mention]:
        keys = (get_class_key(to_readable_name(name)) for name in class_names)
        members = {self._classes_by_key[key] for key in keys if key in self._classes_by_key}
        return {get_class_key(name): _merge_classes(name, members) for name in group_names} if members else {}

    def get_exact_mention(self, name: str, is_plural: bool) -> Mention | None:
        """Return the class or configured group that `name` denotes in full. `is_plural` resolves "glasses"."""
        key = get_class_key(name)
        first, second = (self._by_plural, self._by_singular) if is_plural else (self._by_singular, self._by_plural)
        return first.get(key) or second.get(key)

    def is_class_word(self, word: str) -> bool:
        """Return whether the normalized `word` is part of a class name, or is another name for a class."""
        return word in self._classes_by_word or (word,) in self._by_words

    @functools.cached_property
    def groups(self) -> list[Mention]:
        """The mentions of several classes: named groups, and words that class names share. Sorted by name."""
        shared_words = [word for word, classes in self._classes_by_word.items() if len(classes) > 1]
        mentions = {
            *self._by_words.values(),
            *(mention for word in shared_words for mention in self.find_mentions(word)),
        }
        return sorted(mentions - {*self.classes, self.all_classes}, key=lambda mention: mention.name)

    def find_mentions(self, question: str, previous: Sequence[Mention] = ()) -> list[Mention]:
        """Return the distinct classes and groups in `question`, in order of appearance.

        Of three or more, those in the clause that has the most come first, since the evidence relates the first two.

        Args:
            previous: The mentions of the turn before. They complete a partial name ("and the white ones?"), and they
                are the result if `question` names neither a class nor another object ("and candles?").
        """
        words = split_words(question)
        by_labels: dict[frozenset[str], Mention] = {}
        for mention in self._scan_words(words, previous):
            by_labels.setdefault(mention.labels, mention)
        if len(by_labels) > 2:
            clause_labels = (
                {mention.labels for mention in self._scan_words(split_words(clause), previous)}
                for clause in split_clauses(question)
            )
            main_labels = max(clause_labels, key=len)
            return sorted(by_labels.values(), key=lambda mention: mention.labels not in main_labels)[:MAX_MENTIONS]
        if by_labels:
            return list(by_labels.values())
        if self.classes and WORDS_FOR_ALL_CLASSES.intersection(map(normalize_word, words)):
            return [self.all_classes]
        return [] if _has_unknown_noun(words) else list(previous)

    def _scan_words(self, words: Sequence[str], previous: Sequence[Mention]) -> Iterator[Mention]:
        """Yield the longest full or partial class name at each word."""
        keys = tuple(map(normalize_word, words))
        start = 0
        while start < len(keys):
            mention = None
            for length in range(min(self._max_name_length, len(keys) - start), 0, -1):
                span = keys[start : start + length]
                mention = self._match_full_name(span, words[start]) or self._match_partial_name(span, previous)
                if mention:
                    yield mention
                    start += length
                    break
            if not mention:
                start += 1

    def _match_full_name(self, span: Words, first_word: str) -> Mention | None:
        mention = self._by_words.get(span)
        # The class `AS` is not the word "as".
        is_template_word = len(span) == 1 and span[0] in get_template_words()
        if mention and is_template_word and mention.name.isupper() and not first_word.startswith(mention.name):
            return None
        return mention

    def _match_partial_name(self, span: Words, previous: Sequence[Mention]) -> Mention | None:
        """Return the classes whose names contain every word of `span`, as "black" or "red cells" select them."""
        classes = set.intersection(*(self._classes_by_word.get(word, set()) for word in span))
        if not classes or get_template_words().issuperset(span):
            return None
        previous_words = {word for mention in previous for word in _normalize_name(mention.name)} - set(span)
        shared_counts = {
            mention: len(previous_words.intersection(_normalize_name(mention.name))) for mention in classes
        }
        ends_with_noun = span[-1] in self._last_words
        max_shared_count = max(shared_counts.values())
        if max_shared_count:
            classes = {mention for mention, count in shared_counts.items() if count == max_shared_count}
        elif len(classes) == 1 and len(span) == 1 and not ends_with_noun:
            # "Hot" alone does not refer to hot dogs.
            return None
        return _merge_classes(" ".join(span if ends_with_noun else (*span, "object")), classes)


def _has_unknown_noun(words: Sequence[str]) -> bool:
    """Return whether `words`, which mention no class, have a noun that no template has and no pronoun."""
    words = [word.casefold() for word in words]
    return not _PRONOUNS.intersection(words) and any(
        before in _BEFORE_NOUN or (before in _BEFORE_PLURAL_NOUN and normalize_word(word) != word)
        for before, word in itertools.pairwise(words)
        if normalize_word(word) not in get_template_words()
    )


def _merge_classes(group_name: str, classes: set[Mention]) -> Mention:
    """Return one mention for `classes`. A single class keeps its name, so that "men" are reported as people."""
    if len(classes) == 1:
        return next(iter(classes))
    return Mention(group_name, frozenset(label for mention in classes for label in mention.labels))


_get_cached_vocabulary = functools.lru_cache(maxsize=64)(ClassVocabulary)


def get_vocabulary(labels: Iterable[str], class_groups: Mapping[str, Sequence[str]] | None = None) -> ClassVocabulary:
    """Return the cached vocabulary of a detector's `labels`. `class_groups` maps a group's name to its class names."""
    groups = tuple((name, tuple(class_names)) for name, class_names in (class_groups or {}).items())
    return _get_cached_vocabulary(frozenset(labels), groups)
