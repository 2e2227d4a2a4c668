"""Further templates on which the model is fine-tuned, in the format of `templates`. All are model-written."""

from detinfuse.models.evidence.templates import expand_templates

_SHARED = {
    "existence": """
        A X, is there one?; I'm looking for a X. Do you see one?; Has the image got a X in it?; Does it have a X?
        Is a X among the things in the image?; Check the image for a X.; Are there Xs to be seen?; X present?
        Is there an instance of a X?; Xs: are there any?; Is the X visible?; A X is there.
        Can you confirm the presence of a X?; Do the objects in the image include a X?; Does the X appear at all?
        Is there any sign of a X?; Is a X in view?; Can you see the X?; Is there a X on the image?
        Is a X on display?; I don't see a X. Is there one?; I can't find any Xs. Are there some?; Isn't there a X?
        I didn't notice a X. Did you?; Do we have a X?; Are any Xs left?; Did we get any Xs?; Got Xs?
        Not sure about Xs, are any present?; My colleague says there are no Xs. Do you see any?
        Is there even one X?; Any kind of X in the image?; Does the image show Xs of any type?; Any Xs or not?
        Are there one or more Xs?; Could you check if there are any Xs?; Spot any Xs?; Did the camera catch a X?""",
    "absence": """
        Are Xs absent from the image?; The X is not in the image.; There aren't any Xs.; No Xs here?
        Xs: are there none?
        The image does not contain a X.; Is no X visible?; Is there an absence of Xs?; I don't see a X. Is that right?
        Is the X nowhere to be seen?; Are none of the Xs visible?; Is a X missing among the objects?
        Is it correct that there are no Xs?; Am I right that there is no X?; Is it true that no X is shown?
        So there are no Xs, yes?; Can you confirm that there are no Xs?""",
    "both either": """
        Can you see [both|either] the X [and|or] the Y?; Is a X [and|or] a Y present?; Any Xs [and|or] Ys?
        Does the image have a X [and|or] a Y in it?; A X [and|or] a Y: is [each|either] of them visible?
        [Are both|Is either] of these in the image: a X [and|or] a Y?; Is there a X, [and|or] is there a Y?
        Do Xs [and|or] Ys appear?; Do the X [and|or] the Y [both appear|appear]?""",
    "both": "Do a X and a Y appear together?; Is there a X along with a Y?; Are the X and the Y both in the image?",
    "count": """
        Xs: how many?; What is the X count?; Xs, how many of them are there?; If you count every X, what do you get?
        Add up the Xs.; X count?
        Count each X and give the total.; How many Xs can you count?; What do the Xs add up to?; Total Xs?
        What number of Xs is shown?; How many Xs in all? Answer with a number.; How many of the objects are Xs?
        Count the number of Xs on the image.; What does the X count come to?; How many Xs are there, as a number?
        How many Xs are left?; How many Xs remain?; How many Xs do we have?; I need the number of Xs.
        I can't count the Xs. How many are there?; Don't describe anything, just count the Xs.; Tally the Xs.
        I'd like to know how many Xs there are.; How many Xs did you find?; # of Xs?
        Xs count?; Can you count the Xs?; Could you tell me how many Xs there are?
        Would you count the Xs?; How many Xs have I got?; Number of Xs present.; Quantity of Xs?
        Report the number of Xs.; Have a look and count the Xs. What do you get?; Amount of Xs; How many Xs, if any?""",
    "total": """
        Add up the Xs and the Ys.; What is the sum of the Xs and Ys?; Xs and Ys: how many in all?; Total Xs plus Ys?
        If you add the Xs to the Ys, how many do you get?; Counting both Xs and Ys, how many objects are there?
        What is the X count plus the Y count?; What do the number of Xs and the number of Ys come to together?
        How many objects are either Xs or Ys?; Count the Xs together with the Ys. How many of them are there?""",
    "count_left count_right count_top count_bottom": """
        Count the Xs in the [left|right|top|bottom] half.; On the [left|right|top|bottom] side, how many Xs do you see?
        How many Xs does the [left|right|upper|lower] part of the image contain?
        Xs at the [left|right|top|bottom]: how many?
        How many of the Xs are to the [left|right|top|bottom]?
        Give the total X count for the [left|right|upper|lower] half.
        Looking only at the [left|right|upper|lower] half, what number of Xs can you count?""",
    "exactly": """
        I count N Xs in total.; Do the Xs add up to N?; If I counted all the Xs, would I get N?; Is N the number of Xs?
        Xs: are there exactly N of them?; Do the Xs number N?; Are there only N Xs appear in this image?; N Xs exactly?
        Does the total number of Xs equal N?; Are there N instances of X?; Does the X appear exactly N times?
        Is the X count N?; Are exactly N of the objects Xs?; Is the number of Xs the same as N?; Do the Xs total N?""",
    "more_than fewer_than": """
        Is N [fewer|greater] than the X count?; Is N [lower|higher] than the number of Xs in the image?
        Would N be [smaller|larger] than the count of Xs?; Is N [below|above] the number of Xs?
        Xs: are there [more|fewer] than N of them?; If you count every X, does it come to [over|under] N?
        Do the Xs number [more|less] than N?; Does the X count [go beyond|stay below] N?; [Over|Under] N Xs?
        Do the Xs add up to [more|less] than N in total?; Counting the Xs, do you get [past|below] N?
        Does the X appear [more|fewer] than N times?; Is the number of Xs [larger|smaller] than N?
        The total of Xs is [above|below] N.; The number of Xs in the image is [over|under] N.
        Does the count of Xs [exceed|fall short of] N?; Are there [more|fewer] Xs than N?
        Is the X total [higher|lower] than N?
        Can you count [more|fewer] than N instances of X?; Is N [less|more] than the number of Xs?""",
    "at_least at_most": """
        Xs: are there at [least|most] N of them?; Do the Xs number N or [more|fewer]?; N Xs [minimum|maximum]?
        If you count every X, do you get at [least|most] N?; Do the Xs add up to at [least|most] N in total?
        Does the X count [reach|stay within] N?; Does the X appear at [least|most] N times?; Are there [N+|up to N] Xs?
        Does the count of Xs come to N at the [least|most]?; Can you count at [least|most] N instances of X?""",
    "more fewer": """
        Are Xs [more|less] numerous than Ys?; [More|Fewer] Xs than Ys?
        Count the Xs and the Ys. Are there [more|fewer] of the former?
        Is there a [larger|smaller] number of Xs than of Ys?
        Are the Xs [greater|fewer] in number than the Ys?; Does the X count [exceed|fall short of] the Y count?
        Are there [more|fewer] Xs compared to Ys?; Relative to the number of Ys, is the number of Xs [higher|lower]?
        Compared to the Y count, is the X count [greater|smaller]?
        In comparison with the Ys, are the Xs [more|less] common?
        Count the Ys. Are there [more|fewer] Xs than Ys?; Count the Xs. Are there [more|fewer] Xs than Ys?
        Is the total of Xs [above|below] the total of Ys?; Do Xs appear [more|less] often than Ys?
        Between Xs and Ys, are there [more|fewer] Xs?; Is the X count [larger|smaller] than that of the Ys?
        Does the image have [more|fewer] instances of X than it has of Y?; Can you count [more|fewer] Xs than Ys?""",
    "as_many": """
        Are there exactly as many Xs as there are Ys?; Do the X and Y counts match?; Are Xs and Ys equal in number?
        Xs and Ys: is there the same number of each?; If you count the Xs and the Ys, do you get the same total?
        Are the X count and the Y count tied?; Are Xs as common as Ys?
        Are Xs and Ys equally numerous?
        Is the number of Xs exactly the same for both Xs and Ys?; Do Xs appear as often as Ys?""",
    "which_more which_fewer": """
        Xs or Ys: which appear [more|less] often?; Between Xs and Ys, which has the [higher|lower] count?
        Of the Xs and the Ys, which are [more|less] numerous?; What do you see [more|fewer] of, Xs or Ys?
        Which number is [larger|smaller], that of Xs or that of Ys?; Are Xs or Ys [greater|fewer] in number?
        Which object is the [most|least] common, the X or the Y?
        Does the image have [more|fewer] Xs or [more|fewer] Ys?""",
    "on_left on_right on_top on_bottom": """
        Check the [left|right|top|bottom] half for a X. Is there one?; Any X at the [left|right|top|bottom]?
        Looking only at the [left|right|upper|lower] half, can you spot a X?
        Are Xs in the [left|right|upper|lower] part?
        A X appears on the [left|right|top|bottom] side.; Has the [left|right|top|bottom] of the image got Xs in it?
        Is a X among the objects to the [left|right|top|bottom]?; Is a X [on the left|on the right|up top|down low]?
        I only care about the [left|right|top|bottom] half. Is there a X in it?
        Focus on the [left|right|upper|lower] side of the image. Is a X present there?
        [Left|Right|Top|Bottom] half only: any Xs?""",
    "is_left is_right is_top is_bottom": """
        Does the X sit in the [left|right|upper|lower] half?; Is the X closer to the [left|right|top|bottom] edge?
        The X is at the [left|right|top|bottom] of the image.
        Find the X. Is it more to the [left|right|top|bottom] side?
        Is the [left|right|top|bottom] half where the X is?; Is the X [on the left|on the right|high up|low down]?
        Can the X be seen on the [left|right|upper|lower] side?""",
    "position height": """
        Locate the X and answer [left or right|top or bottom].; Where is the X, [left or right|upper or lower] half?
        Should I look [left or right|up or down] to find the X?; Is the X [left or right|high or low] in the image?
        Does the X sit in the [right|lower] half or the [left|upper] half?
        The X: [left side or right side|top or bottom]?
        What is the [horizontal|vertical] position of the X, [left or right|top or bottom]?
        Which half of the image contains the X, [left or right|top or bottom]?
        Is the X [left or right of|above or below] center?
        Where is the X? Is it further to the [left or the right|top or the bottom]?""",
    "position": """
        The X is on what side?; On which side of the image do you see the X?; Which side of the image is the X on?
        Which side of the image does the X appear on?; Find the X and give its side.; X: left or right?
        Would you say the X is on the right or on the left?; Which half has the X, the left one or the right one?""",
    "left_of right_of above below": """
        [To the left of|To the right of|Above|Below] the Y, is that where the X is?; X [left of|right of|above|below] Y?
        Find the Y. Is the X [to the left of|to the right of|above|below] it?
        Look at the Y. Is the X [left of|right of|higher than|lower than] the Y?
        Find the X. Is it [to the left of|to the right of|above|below] the Y?
        Relative to the Y, does the X sit [on the left|on the right|higher up|lower down]?
        Is the X [on the left|on the right|higher|lower] compared with the Y?
        Does the X sit [left of|right of|above|below] the Y?
        Of the X and the Y, is the X the one further [left|right|up|down]?
        Is the position of the X [to the left of|to the right of|above|below] that of the Y?
        Is the X nearer the [left|right|top|bottom] edge of the image than the Y is?
        Is the X [horizontally left of|horizontally right of|vertically above|vertically below] where the Y is?
        Is the X [left from|right from|up above|down below] the Y?
        Is the X more to the [left|right|top|bottom] than the Y?""",
    "relative_position relative_height": """
        Find the Y. Is the X [left or right of|above or below] it?
        Find the X. Is it [left or right of|above or below] the Y?
        [Left or right|Above or below]: where is the X relative to the Y?; X [left or right of|over or under] Y?
        From the Y, do I look [left or right|up or down] to find the X?
        Is the X [further left or right|higher or lower] than the Y?
        Relative to the Y, does the X sit [left or right|higher or lower]?
        Is the X [left of|above] the Y or [right of|below] it?
        What is the [horizontal|vertical] position of the X relative to the Y, [left or right|above or below]?
        Is the X [left of|above] the Y or [right of|below] the Y?
        Is the X [on the left or right side of|below or above] the Y?
        Compared with the Y, where is the X: [more to the left or right|further up or further down]?""",
    "relative_position": "The X is on which side of the Y?; On what side of the Y do you see the X, left or right?",
    "larger smaller": """
        Is the size of the X [greater|less] than that of the Y?; Of the X and the Y, is the X the [larger|smaller] one?
        Does the X fill [more|less] of the image than the Y does?; In size, is the X [larger|smaller] than the Y?
        Is the X [larger|smaller] compared to the Y?; Relative to the Y, does the X occupy [more|less] space?
        Look at the Y. Is the X [larger|smaller] than it?; Look at the X. Is it [larger|smaller] than the Y?
        Look at the Y. Is the X [larger|smaller] than the Y?; Take the Y: does the X look [bigger|smaller] than the Y?
        Is the X's area [larger|smaller] than the Y's?; X [bigger|smaller] than Y?
        Is the X a [larger|smaller] object than the Y?""",
    "which_left which_right which_higher which_lower which_larger which_smaller": """
        The X or the Y: which one is [more to the left|more to the right|higher up|lower down|bigger|smaller]?
        Of the X and the Y, which is [on the left|on the right|above the other|below the other|larger|smaller]?
        Between the X and the Y, which object is the [leftmost|rightmost|highest|lowest|largest|smallest]?
        Is the X or the Y [further left|further right|further up|further down|larger in size|smaller in size]?""",
    "which_left which_right which_higher which_lower": """
        Which sits closer to the [left|right|top|bottom] edge, the X or the Y?
        Which of the two is [left of|right of|higher than|lower than] the other, the X or the Y?""",
    "which_larger which_smaller": """
        Which takes up [more|less] of the image, the X or the Y?; Does the X or the Y cover a [larger|smaller] area?""",
    "text_existence": """
        Does it say W?; W, is that written somewhere?; Any writing that says W?
        I'm looking for the word W. Is it there?
        Among the words in the image, do you find W?; Is there a sign that reads W?; Is W visible?; Is W spelled out?
        Is the word in the image W?; Do the letters W appear as text?; Is there text which has W on it?
        Can you read W?""",
    "text_reading text_ending": """
        Transcribe the word whose [first|last] letters are W.; [Starting|Ending] with W, what word is written here?
        Find the word with the [prefix|suffix] W and write it out.; I see W at the [start|end]. What's the whole word?
        Of the words visible, which one [opens|ends] with W?; What does the text [starting|ending] in W say?
        Word [starting|ending] with W?; A word [begins|ends] with W. Spell the complete word.""",
    "above below": """
        Is the X [over|under] the Y?; Is the X [higher|lower] than the Y?; Is the X further [up|down] than the Y?
        Does the X appear [over|underneath] the Y?; Is the X [higher up than|beneath] the Y?
        The X is [over|under] the Y, correct?; Does the X sit [over|under] the Y?""",
    "any_left_of any_right_of any_above any_below": """
        Is a X [left of|right of|over|under] a Y?; [Left of|Right of|Above|Below] the Y, do you see a X?
        Is any X [on the left of|on the right of|higher than|lower than] the Y?
        Do you see Xs [to the left of|to the right of|over|beneath] the Y?
        Is at least one X [left of|right of|above|below] the Y?; Any Xs [left of|right of|over|under] the Y?
        Is there a X [on the left of|on the right of|over|under] the Y?""",
    "more_than fewer_than at_least at_most": """
        Are there [>|<|≥|≤]N Xs?; Xs [>|<|≥|≤] N?; Xs [>|<|>=|<=] N?; Is the X count [>|<|≥|≤] N?
        Are there [>|<|>=|<=] N Xs?; Is the number of Xs [>|<|>=|<=] N?; X count [>|<|≥|≤] N?
        Do we have [more than|fewer than|at least|at most] N Xs?; Got [over|under|at least|no more than] N Xs?
        I need [more than|less than|at least|at most] N Xs. Is that the case?""",
    "nearest": """
        What is nearest to the X?; Which object is closest to the X?; What is the closest thing to the X?
        Name the object next to the X.""",
    "list": """
        Give me an inventory.; Tell me all the objects that were found.; List all items with their counts.
        What did you detect? Name everything.; Enumerate every object.""",
}

# The same templates by kind.
PARAPHRASES = expand_templates(_SHARED)
