"""The templates of each kind of question. All are model-written.

X and Y are classes, Xs and Ys their plurals, N is a number and W a quoted word. Kinds that differ in a word or two
share their templates, and `[left|right]` has that word for each. `prepare` uses a kind's first template by default.
Every third is held out for tests: no training example has it. The others are answered from the boxes alone, so each
must have exactly one meaning.
"""

import re

from detinfuse.data.inflection import add_article, pluralize_name

_SHARED = {
    "existence": """
        Is there a X in the image?; Are there any Xs?; Can you see a X here?
        Do you see any Xs in the image?; Is a X present?; Does this photo show a X?
        Does the image contain a X?; Is there a X?; Is a X visible anywhere?
        There is a X in the image. True?; Does a X appear in the image?; Has this picture got any Xs in it?
        Is a X shown?; Any Xs in the image?; Would I find a X in this scene?
        Tell me whether there is a X.; Are Xs visible?; Is a X among the things pictured?
        Is the X in the image?; Can a X be seen?; Say if the photo includes a X.
        Is a X part of the scene?; The image has a X.; A X is in this shot, correct?
        Does any X exist in the image?; Is a X one of the objects shown?; Any sign of a X?
    """,
    "absence": """
        Are there no Xs in the image?; Is the image free of Xs?; Is there no X here?
        Is the X missing from the image?; Is a X absent?; Is this a photo without Xs?
        The image has no X.; Does the image lack a X?; No Xs are visible, true?
        Is the image without any X?; There is no X.
    """,
    "both either": """
        Is there [both|either] a X [and|or] a Y in the image?; Are there Xs [and|or] Ys?
        Does the photo show a X [and|or] a Y?; Do you see a X [and|or] a Y?
        Does the image contain [both|either] Xs [and|or] Ys?; Are [both|either] a X [and|or] a Y visible?
        Is there a X [as well as|or] a Y?
    """,
    "count": """
        How many Xs are in the image?; How many Xs?; Count the Xs in this photo.
        How many Xs are there?; Count all the Xs.; What number of Xs can you see?
        How many Xs do you see in total?; What is the number of Xs in the image?; What is the total of Xs shown here?
        Give the X count.; How many Xs does the image contain?; Xs: how many?
        Tell me how many Xs appear.; What is the total count of Xs?; State the quantity of Xs pictured.
        Exactly how many Xs can be seen?; There are how many Xs?; The photo has how many Xs altogether?
        Number of Xs?; Count how many Xs are visible.; How many of the objects are Xs?
        How many times does a X appear?; How many instances of X are present?
    """,
    "total": """
        How many Xs and Ys are in the image in total?; How many Xs and Ys are there?; Count the Xs and Ys together.
        What is the total number of Xs and Ys?; How many Xs plus Ys are there together?; How many Xs or Ys can you see?
        Count all the Xs and the Ys.
    """,
    "count_left count_right count_top count_bottom": """
        How many Xs are in the [left|right|top|bottom] half of the image?
        How many Xs are [on the left|on the right|at the top|at the bottom]?
        Count the Xs in the [left|right|upper|lower] half.
        What is the number of Xs on the [left|right|upper|lower] side?
    """,
    "exactly": """
        Are there exactly N Xs in the image?; Are there N Xs?; Does this photo show exactly N Xs?
        Is there a total of N Xs in the image?; Are there only N Xs?; Is N the number of Xs here?
        Is the number of Xs N?; Do you see exactly N Xs?; Do the Xs number precisely N?
        The image contains N Xs. True?; Is the X count equal to N?; Can you count N Xs, no more and no less?
        Do N Xs appear in the image?; There are exactly N Xs.; Are N Xs visible in all?
        Does the count of Xs come to N?
    """,
    "more_than fewer_than": """
        Are there [more|fewer] than N Xs in the image?; Do you see [over|under] N Xs?
        Can you see [more|fewer] than N Xs here?; Is the number of Xs [greater|less] than N?
        Is the X count [above|below] N?; Does this photo show [more|fewer] than N Xs?
        Does the image contain [more|less] than N Xs?; Does the number of Xs [exceed|fall short of] N?
        Do the Xs number [over|under] N?; There are [more|fewer] than N Xs. True?
        Is the count of Xs [higher|lower] than N?; Is N [less|more] than the number of Xs?
        Are [more|fewer] than N Xs visible?; Is the total number of Xs [larger|smaller] than N?
    """,
    "at_least at_most": """
        Are there at [least|most] N Xs in the image?; Are there N or [more|fewer] Xs?
        Does this photo show at [least|most] N Xs?; Do you see no [fewer|more] than N Xs?
        Is the number of Xs at [least|most] N?; Can you count N Xs or [more|less]?
        Does the image contain a [minimum|maximum] of N Xs?; Is the X count N or [higher|lower]?
        Are at [least|most] N Xs visible?; There are N Xs at [least|most].
        Is the number of Xs [greater|less] than or equal to N?; Is N the [minimum|maximum] number of Xs here?
        Are there [N Xs or more|up to N Xs]?
    """,
    "more fewer": """
        Are there [more|fewer] Xs than Ys in the image?; Is the number of Xs [greater|smaller] than the number of Ys?
        Does this photo show [more|fewer] Xs than Ys?; [Do|Are] the Xs [outnumber|outnumbered by] the Ys?
        Do you see [more|less] Xs than there are Ys?; Are Xs [more|less] numerous than Ys here?
        Compared with Ys, are there [more|fewer] Xs?; Is the X count [higher|lower] than the Y count?
        There are [more|fewer] Xs than Ys, true?; Does the number of Xs [exceed|fall short of] that of Ys?
        Are Xs [more|less] common than Ys?
    """,
    "as_many": """
        Are there as many Xs as Ys in the image?; Is the number of Xs the same as the number of Ys?
        Does this photo show equally many Xs and Ys?; Are there equal numbers of Xs and Ys?
        Do you see the same number of Xs as Ys?; Are Xs and Ys equal in number?; Does the X count match the Y count?
        Is the count of Xs equal to that of Ys?
    """,
    "which_more which_fewer": """
        Are there [more|fewer] Xs or Ys in the image?; Which are there [more|fewer] of, Xs or Ys?
        Do you see [more|fewer] Xs or [more|fewer] Ys?; Which is [more|less] common, Xs or Ys?
        Are there [more|fewer] Xs or [more|fewer] Ys?
    """,
    "on_left on_right on_top on_bottom": """
        Is there a X [on the left side|on the right side|in the top half|in the bottom half] of the image?
        Are there any Xs [on the left|on the right|at the top|at the bottom]?
        Can you see a X [on the left|on the right|at the top|at the bottom]?
        Does the [left|right|upper|lower] part of the image contain a X?
        Do you see a X in the [left|right|top|bottom] half?
        Does the [left|right|upper|lower] half of this photo show a X?
        Is a X visible towards the [left|right|top|bottom]?; On the [left|right|top|bottom] side, is there a X?
        Does any X appear in the [left|right|upper|lower] part?
    """,
    "is_left is_right is_top is_bottom": """
        Is the X [on the left side|on the right side|in the top half|in the bottom half] of the image?
        Is the X [on the left|on the right|at the top|at the bottom]?
        Does the X lie in the [left|right|upper|lower] half?; The X is in the [left|right|upper|lower] part. True?
        Is the X towards the [left|right|top|bottom]?
    """,
    "position height": """
        Is the X [on the left or the right side|in the top or the bottom half] of the image?
        Is the X [on the right or on the left|at the bottom or at the top]?
        Which half of the photo is the X in, [right or left|bottom or top]?
        [Left or right|Top or bottom]: where is the X?; [Which side is the X on|Is the X in the upper or lower part]?
        Where is the X: [to the left or to the right|at the top or at the bottom]?
        In which half does the X appear, the [left or the right|top or the bottom]?
        Is the X closer to the [left or right|top or bottom] edge?
        [On which side of the picture do you see the X|Does the X lie towards the top or the bottom]?
        [What side of the image has the X|Is the X in the lower or the upper half]?
        Tell me whether the X is more to the [left or the right|top or the bottom].
    """,
    "left_of right_of": """
        Is the X to the [left|right] of the Y?; Is the X [left|right] of the Y in the image?
        Does the X lie on the [left|right] of the Y?; The X is at the [left|right] side of the Y. True?
        Is the X further [left|right] than the Y?; Seen from the Y, is the X to the [left|right]?
        Compared with the Y, is the X more to the [left|right]?; Is the X closer to the [left|right] edge than the Y?
        Do you see the X on the Y's [left|right]?; Does the X appear [left|right] of the Y?
    """,
    "above below": """
        Is the X [above|below] the Y?; Does the X appear [above|below] the Y?
        Does the X lie [above|below] the Y?; The X is [above|below] the Y. True?
        [Above|Below] the Y, do you see the X?; Seen from the Y, is the X [higher up|lower down]?
    """,
    "any_left_of any_right_of any_above any_below": """
        Is there a X [to the left of|to the right of|above|below] the Y?
        Are there any Xs [left of|right of|above|below] the Y?
        Can a X be found [left of|right of|above|below] the Y?
        Does the Y have a X [to its left|to its right|above it|below it]?
        [To the left of|To the right of|Above|Below] the Y, is there a X?
    """,
    "relative_position relative_height": """
        Is the X [to the left or the right of|above or below] the Y?; Is the X [right or left of|below or above] the Y?
        Seen from the Y, is the X [further right or further left|higher or lower]?
        Compared with the Y, is the X [on the left or on the right|above or below]?
        [On which side of the Y is the X|Does the X appear above or below the Y]?
        [Left or right|Above or below]: where is the X, relative to the Y?
        Where is the X compared with the Y, [left or right|above or below]?
        Is the X [further left or further right|higher or lower] than the Y?
        Does the X lie [to the right or to the left of|below or above] the Y?
        Is the X [on the Y's left or right|below or above the Y in the image]?
        [Which side of the Y is the X on|Does the Y have the X above or below it]?
    """,
    "larger smaller": """
        Is the X [larger|smaller] than the Y?; Does the X look [bigger|smaller] than the Y?
        Does the X appear [larger|smaller] than the Y here?; Does the X take up [more|less] of the image than the Y?
        Compared with the Y, is the X [bigger|smaller] in size?; The X is [bigger|smaller] than the Y, true?
        Does the X cover [more|less] area than the Y?; Does the X cover a [larger|smaller] area than the Y?
    """,
    "which_left which_right which_higher which_lower which_larger which_smaller": """
        Which is [further left|further right|higher|lower|larger|smaller], the X or the Y?
        Is the X or the Y [on the left|on the right|at the top|at the bottom|bigger|smaller]?
        Of the X and the Y, which is [more to the left|more to the right|higher up|lower down|larger|smaller]?
        What is [on the left|on the right|above|below|bigger|smaller], the X or the Y?
    """,
    "text_existence": """
        Does the word W appear in the image?; Is the word W written anywhere?; Can you read W anywhere here?
        Does the image contain the text W?; Do you see the word W?; Is W written in this photo?
        Does any text say W?; Is W one of the words in the image?; Is there a sign that reads W?
        The word W is visible. True?; Can the word W be read?; Is W printed somewhere?
        Is there any writing that spells W?; Is W part of the text?
    """,
    "text_reading text_ending": """
        Which word in the image [starts|ends] with W?; What word [begins|finishes] with the letters W?
        A word here [begins|ends] with W. What is it?; Give the word [starting|ending] with W.
        Complete the word that [starts|ends] with W.; Read out the word whose [first|last] letters are W.
        Which word has W as its [first|last] letters?; Find the full word with the [prefix|suffix] W.
        What is the text that [starts|ends] in W?; Read the word [beginning|ending] with W.
        There is a word that [starts|ends] with W. Which?
    """,
    "list": """
        List everything in the image.; List all the objects.; Which objects does this photo show?
        What objects are in the image?; List the objects that you see.; Name all the things pictured.
        What objects do you see?; List everything you see.
    """,
}


def expand_templates(shared: dict[str, str]) -> dict[str, list[str]]:
    """Return the templates by kind, with each `[a|b]` replaced by that kind's alternative."""
    templates: dict[str, list[str]] = {}
    for kinds, text in shared.items():
        for index, kind in enumerate(kinds.split()):
            expanded = re.sub(r"\[(.*?)\]", lambda words: words[1].split("|")[index], text)  # noqa: B023
            templates.setdefault(kind, []).extend(line.strip() for line in re.split("[;\n]", expanded) if line.strip())
    return templates


QUESTION_TEMPLATES = expand_templates(_SHARED)


def get_train_templates(kind: str) -> list[str]:
    """Return the templates of `kind` that are not held out for tests."""
    return [template for index, template in enumerate(QUESTION_TEMPLATES[kind]) if index % 3 != 2]


def get_test_templates(kind: str) -> list[str]:
    """Return every third template of `kind`. No training example uses them."""
    return QUESTION_TEMPLATES[kind][2::3]


def fill_template(template: str, x: str = "", y: str = "", n: int | None = None, w: str = "") -> str:
    """Return `template` with its slots filled, and with articles, plurals and the verb inflected to match.

    Args:
        x: The countable singular name for the slot X.
        y: The same for the slot Y.
        n: The number for the slot N.
        w: The unquoted text for the slot W.
    """
    if n == 1 and "N Xs" in re.sub(r" or \w+", "", template):
        template = re.sub(r"\b([Aa]re)\b", lambda verb: "Is" if verb[1] == "Are" else "is", template)
        template = re.sub(r"N((?: or \w+)?) Xs", r"one\1 X", template)
    values = {"X": x, "Y": y, "N": str(n), "W": f'"{w}"'}

    def fill_slot(slot: re.Match[str]) -> str:
        text = pluralize_name(values[slot[2]]) if slot[3] else values[slot[2]]
        text = add_article(text) if slot[1] else text
        return text if slot.start() else text[:1].upper() + text[1:]

    return re.sub(r"\b([Aa] )?([XYNW])(s?)\b", fill_slot, template)
