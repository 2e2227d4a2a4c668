"""Matching free-form replies against reference answers, for a user's table and for the arbiter.

The official benchmarks have their own rules, and do not use these.
"""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from string import ascii_uppercase

from detinfuse.backends.endpoint import strip_reasoning
from detinfuse.benchmarks.normalization import Tokens, is_number, normalize_text, tokenize_answer
from detinfuse.benchmarks.structured_answers import parse_structure
from detinfuse.data.inflection import singularize_word
from detinfuse.data.markup import GROUNDING_MARKER

VERBS = set("is are was were has have see sees shows says reads it's that's there's they're".split())
# Together with the question's words, these turn a short answer into a sentence without adding a claim.
FILLERS = VERBS | set("there it this that they i can in on of to at here image picture photo visible total".split())
NEGATIONS = set("no not never neither nor without isn't aren't wasn't don't doesn't can't cannot".split())
# A reply with one of these words does not state an exact count.
QUALIFIERS = NEGATIONS | set(
    "or than least most over under up between half dozen hundred thousand million pair pairs minus negative k".split()
)

MAX_COUNT_DIGITS = 9

_MARKED_ANSWER = re.compile(r"<answer>(.*?)</answer>|\\boxed\{([^{}]*)\}", re.DOTALL)
_COORDINATES = re.compile(r"[(\[][-\d.\s]+(?:,[-\d.\s]+)+[)\]]")
_LEADING_YES_OR_NO = re.compile(r"(yes|no)(?=$| ?[^\w\s'/-]| - | (?:there|it|the|this|that|they|he|she|i|we|an?)\b)")
_STANDALONE_YES_OR_NO = re.compile(r"\b(yes|no)(?=$|[.,!;])")
_THERE_IS = re.compile(r"there(?: is| are|'s)(?P<negation>n't| not?\b)?")
_COUNT_QUESTION = re.compile(r"\b(how many|number of|count|total)\b")
# "The number of the bus" asks for an identifier, while "the number of the dogs" asks for a count.
_NUMBER_AS_IDENTIFIER = re.compile(
    r"\bnumber of (?:the|this|that|his|her) (?!(?:\w+ ){0,2}(?:\w+[^\Wsu]s|people|men|children)\b)"
)
# "A" and "I" are also words. Before another word, they are option letters only if it is "is" or a conjunction.
_LETTER = r"([B-HJ-Z]|[AI](?! (?!is\b|or\b|and\b|because\b|since\b)\w))(?![\w'+-])"
_STATED_LETTER = re.compile(rf"(?i:answer|choice)(?i: is| would be)?:?\s*(?i:option )?[(\[]?{_LETTER}")
_STANDALONE_LETTER = re.compile(rf"(?<![\w'/-]){_LETTER}")
_TWO_LETTERS = re.compile(r"\b[A-Z]\)?,? (or|and) \(?[A-Z]\b")
_NEGATED_LETTER = re.compile(
    r"(?i:not|n't)(?: be)?(?i: option)? \(?[A-Z]\b\)?|\(?\b[A-Z]\)? is(?:n't| not| wrong| incorrect)"
)


def extract_final_answer(reply: str) -> str:
    """Return `reply` without its reasoning, its answer tags and its grounding markers, which servers often drop."""
    reply = GROUNDING_MARKER.sub("", strip_reasoning(reply))
    marked = _MARKED_ANSWER.findall(reply)
    return ("".join(marked[-1]) if marked else reply).strip()


def normalize_reference(reference: str) -> Hashable:
    """Return a key that is equal for references that state the same answer."""
    answer = extract_final_answer(reference) or reference
    return parse_structure(answer) or tokenize_answer(_insert_coordinate_spaces(answer))


def _insert_coordinate_spaces(text: str) -> str:
    """Add a space after each comma of `(110,120)`, which would otherwise be read as a thousands separator."""
    return _COORDINATES.sub(lambda match: match[0].replace(",", ", "), text)


def matches_reference(reply: str, reference: str, question: str) -> bool:
    """Return whether `reply` states `reference`, alone or in a sentence that adds no other claim."""
    if reply == reference:
        return True
    reply = extract_final_answer(reply)
    reference = extract_final_answer(reference) or reference
    expected_structure = parse_structure(reference)
    # The items of a flat array may also be listed without brackets, and are then compared as words.
    is_bare_list = re.fullmatch(r"\[[^\[{]*", reference) and not re.search(r"[\[{]", reply)
    if expected_structure and not is_bare_list:
        return parse_structure(reply, allow_prose=True) == expected_structure
    if tokenize_answer(_insert_coordinate_spaces(reply)) == tokenize_answer(_insert_coordinate_spaces(reference)):
        return True
    reply_tokens = tokenize_answer(reply)
    reference_tokens = tokenize_answer(reference)
    if reply_tokens == reference_tokens:
        return True
    if not reference_tokens:
        return False
    if reference_tokens in (("yes",), ("no",)):
        return _parse_yes_no(normalize_text(reply), normalize_text(question)) == reference_tokens[0]
    is_numeric_reference = len(reference_tokens) == 1 and is_number(reference_tokens[0])
    if is_numeric_reference and _COUNT_QUESTION.search(normalize_text(question)):
        return _extract_count(reply_tokens, tokenize_answer(question)) == reference_tokens[0]
    contexts = _find_contexts(reply_tokens, reference_tokens)
    return any(_is_question_restatement(context, tokenize_answer(question)) for context in contexts)


def parse_count(reply: str, question: str) -> int | None:
    """Return the integer count that `reply` states. Return None if it states none, or `question` asks for none."""
    if not _COUNT_QUESTION.search(_NUMBER_AS_IDENTIFIER.sub("", normalize_text(question))):
        return None
    count = _extract_count(tokenize_answer(extract_final_answer(reply)), tokenize_answer(question))
    if count and count.isdecimal() and len(count) <= MAX_COUNT_DIGITS:
        return int(count)
    return None


def _get_content_words(tokens: Iterable[str]) -> set[str]:
    """Return the singular forms of the tokens that are not `FILLERS`."""
    return {singularize_word(token) for token in tokens if token not in FILLERS}


def _parse_yes_no(reply: str, question: str) -> str | None:
    """Return "yes", "no" or None for a normalized reply. "There is (no) cat" also answers "Is there a cat?"."""
    if leading_match := _LEADING_YES_OR_NO.match(reply):
        answer = leading_match[1]
        is_consistent = all(word == answer for word in _STANDALONE_YES_OR_NO.findall(reply))
        return answer if is_consistent else None
    there_is_match = _THERE_IS.match(reply)
    if there_is_match and re.match(r"(is|are) there\b", question):
        reply_words = _get_content_words(tokenize_answer(reply[there_is_match.end() :]))
        question_words = _get_content_words(tokenize_answer(question))
        if reply_words - {"any"} == question_words - {"any"}:
            return "no" if there_is_match["negation"] else "yes"
    return None


def _extract_count(reply_tokens: Tokens, question_tokens: Tokens) -> str | None:
    """Return the reply's only number that is not from the question. "There are no dogs" gives "0"."""
    new_tokens = list(reply_tokens)
    for token in question_tokens:
        if token in new_tokens:
            new_tokens.remove(token)
    new_words = _get_content_words(new_tokens) - set(map(singularize_word, question_tokens))
    if new_words == {"no"} and reply_tokens[-1] != "no":
        return "0"
    numbers = set(filter(is_number, new_tokens))
    is_exact = all(token not in QUALIFIERS and token[0].isalnum() for token in new_tokens)
    return numbers.pop() if is_exact and len(numbers) == 1 else None


def _find_contexts(tokens: Tokens, phrase: Tokens) -> list[Tokens]:
    """Return, for each occurrence of `phrase` in `tokens`, the tokens before and after it."""
    starts = (start for start in range(len(tokens)) if tokens[start : start + len(phrase)] == phrase)
    return [tokens[:start] + tokens[start + len(phrase) :] for start in starts]


def _is_question_restatement(context: Tokens, question_tokens: Tokens) -> bool:
    """Return whether `context` is a clause that repeats the question's words in order, and none of its alternatives."""
    alternatives: set[str] = set()
    for index, token in enumerate(question_tokens):
        if token == "or":
            alternatives.update(question_tokens[index - 1 : index + 2])
    if VERBS.isdisjoint(context) or not (alternatives - FILLERS).isdisjoint(context):
        return False
    # `in` consumes the iterator, so this tests for a subsequence.
    remaining_words = map(singularize_word, question_tokens)
    return all(singularize_word(token) in remaining_words for token in context if token not in FILLERS)


def _find_quoted_options(reply_tokens: Tokens, option_tokens: Mapping[str, Tokens]) -> list[str]:
    """Return the letters of the options whose text occurs in the reply. A reply with a negation quotes none."""
    if not NEGATIONS.isdisjoint(reply_tokens):
        return []
    quoted_options = {
        letter: tokens for letter, tokens in option_tokens.items() if _find_contexts(reply_tokens, tokens)
    }
    # "a hot dog" does not quote the option "dog" if "hot dog" is also an option.
    return [
        letter
        for letter, tokens in quoted_options.items()
        if not any(any(_find_contexts(other_tokens, tokens)) for other_tokens in quoted_options.values())
    ]


def parse_selected_option(reply: str, options: Sequence[str]) -> str | None:
    """Return the letter of the one option that `reply` selects, or None if it selects none or several.

    Six rules are tried, from the most explicit to the least. The first that finds a valid letter decides.
    """
    reply = extract_final_answer(reply)
    reply_tokens = tokenize_answer(reply)
    text = _NEGATED_LETTER.sub(" ", reply.replace("*", ""))
    options_by_letter = dict(zip(ascii_uppercase, options, strict=False))
    option_tokens = {letter: tokenize_answer(option) for letter, option in options_by_letter.items()}

    bare_letters = re.findall(r"^[(\[]?([A-Z])[.):\]]*$", normalize_text(text).upper())
    exact_text_letters = [letter for letter, tokens in option_tokens.items() if tokens == reply_tokens][:1]
    stated_letters = [] if _TWO_LETTERS.search(text) else _STATED_LETTER.findall(text)[-1:]
    delimited_letters = [
        letter
        for letter, option in options_by_letter.items()
        if re.search(rf"(?m)^\s*{letter}[.):](\s|$)|[(\[]{letter}[)\]]|\b{letter}[.):] {re.escape(option)}", text)
    ]
    quoted_letters = _find_quoted_options(reply_tokens, option_tokens)
    # The C of "vitamin C" is part of an option's text, and not an option's letter.
    quoted_tokens = {token for letter in quoted_letters for token in option_tokens[letter]}
    standalone_letters = [letter for letter in _STANDALONE_LETTER.findall(text) if letter.lower() not in quoted_tokens]

    candidates_by_rule = (
        bare_letters,
        exact_text_letters,
        stated_letters,
        delimited_letters,
        standalone_letters,
        quoted_letters,
    )
    for candidates in candidates_by_rule:
        valid_letters = set(candidates) & set(options_by_letter)
        if valid_letters:
            return valid_letters.pop() if len(valid_letters) == 1 else None
    return None
