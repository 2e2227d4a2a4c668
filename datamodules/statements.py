"""Model-written statements on counts and positions, which `question_variants` turns into yes/no questions.

They use the slots and the `[a|b]` alternatives of `evidence.templates`. The kinds of one family have lists of equal
length, so one index gives questions that differ only in the fact that they ask for.
"""

from detinfuse.models.evidence.templates import expand_templates

_COMPARED_NUMBERS = """
    [more than N|fewer than N|at least N|at most N|exactly N]; [more than N|less than N|N or more|N or fewer|N]
    [over N|under N|N or more|N or less|precisely N]; [> N|< N|≥ N|≤ N|= N]; [>N|<N|>= N|<= N|exactly N]
    [above N|below N|a minimum of N|a maximum of N|just N]; [>N|<N|≥N|≤N|N exactly]
    [greater than N|lower than N|no fewer than N|no more than N|equal to N]
    [more than N|fewer than N|at least N|up to N|only N]
    [greater than N|less than N|greater than or equal to N|less than or equal to N|equal to N]
    [in excess of N|short of N|not less than N|not more than N|N on the dot]
""".replace("\n", ";").strip("; ")
_NUMBER_FRAMES = ("there are {} Xs", "the number of Xs is {}", "the X count is {}", "the image shows {} Xs", "{} Xs")

STATEMENTS = expand_templates(
    {
        "more_than fewer_than at_least at_most exactly": ";".join(
            frame.format(number.strip()) for frame in _NUMBER_FRAMES for number in _COMPARED_NUMBERS.split(";")
        ),
        "more fewer as_many": """
            there are [more Xs than|fewer Xs than|as many Xs as] Ys;
            we have [more Xs than|less Xs than|as many Xs as] Ys
            [more Xs than|fewer Xs than|as many Xs as] Ys; the Xs [outnumber|are outnumbered by|are as many as] the Ys
            the number of Xs is [greater than|smaller than|equal to] the number of Ys; Xs [>|<|=] Ys
            the X count is [higher than|lower than|the same as] the Y count; number of Xs [>|<|=] number of Ys
            Xs are [more numerous than|less numerous than|as numerous as] Ys
            the image shows [more Xs than|fewer Xs than|as many Xs as] there are Ys
        """,
        "left_of right_of above below": """
            the X is [to the left of|to the right of|above|below] the Y; the X is [left of|right of|over|under] the Y
            the X appears [left of|right of|above|below] the Y; X [left of|right of|above|under] Y
            the X is located [on the left of|on the right of|higher than|lower than] the Y
            the X sits [to the left of|to the right of|above|beneath] the Y
        """,
        "any_left_of any_right_of any_above any_below": """
            there is a X [to the left of|to the right of|above|below] the Y; a X is [left of|right of|over|under] a Y
            a X appears [left of|right of|above|below] the Y; a X [left of|right of|above|under] the Y
            some X is located [on the left of|on the right of|higher than|lower than] the Y
            you see a X [to the left of|to the right of|above|underneath] the Y
        """,
        "on_left on_right on_top on_bottom": """
            there is a X [on the left|on the right|at the top|at the bottom]; the [left|right|upper|lower] half has a X
            there are Xs in the [left|right|top|bottom] half; a X appears [left of|right of|above|below] the middle
            you can see a X on the [left|right|upper|lower] side; in the [left|right|top|bottom] part there are Xs
            there is at least one X on the [left|right|upper|lower] side; Xs are present on the [left|right|top|bottom]
            one or more Xs are in the [left|right|top|bottom] half; the [left|right|top|bottom] side contains any Xs
        """,
        "existence absence": """
            there [is a|is no] X; there [are|are no] Xs; the image [contains|does not contain] a X; [a|no] X is visible
            the image [has|doesn't have any] Xs; you [can|can't] see any Xs; [a|no] X shows up
            [one or more|zero] Xs are present; [at least one|not one] X is shown; the image [shows|lacks] Xs of any kind
            [a|no] X of some sort is present; the image [includes|is free of] Xs; we [have|have no] Xs
        """,
    }
)
