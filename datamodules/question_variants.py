"""Model-written phrases that vary a question without changing its answer, and questions that boxes cannot answer."""

import random
import re


def split_phrases(text: str) -> list[str]:
    """Return the phrases of `text`, which are separated by `|` or a line break."""
    return [phrase.strip() for phrase in re.split("[|\n]", text) if phrase.strip()]


# Each stands for the whole image.
SCENE_PHRASES = split_phrases("""
    here | in this scene | in view | in the frame | in this shot | on the board | on the tray | in the room
    in the area | on the slide | in the tank | on the shelf | in the sample | in the field | on screen
    in this scan | at the moment | today
    right now | in the snapshot | in my upload | in the attached file | in front of the camera | on the line
    left in the picture | still in the picture | overall | in this one | in the batch | on site | in the lot | in there
    that you can see | as far as you can tell | in the whole picture | on this page | in the box | in play | out there
""")
OPENINGS = split_phrases("""
    Hi! | Hello, | Quick question: | Please tell me: | Okay, | Sorry to bother you. | I am doing a check.
    Look closely. | For my report: | I took this an hour ago. | Hey, | My eyes are not good.
    One more thing: | I'm not sure myself.
    We are reviewing our records and the log is missing, so I have to ask. | Don't guess. | Just curious, | So
    The light was poor when this was taken, but do what you can. | No need to explain. | Can you help me out?
    I can't open the file on this device, and someone is waiting for the result. | Take a good look. | Next:
""")
CLOSINGS = split_phrases("""
    Thanks! | Thank you. | Please. | Be brief. | I need it for a form. | No details needed. | Be precise. | It's urgent.
    I can't tell. | Keep it short. | Do not explain. | Let me know. | I lost track.
""")
SYSTEM_TEXTS = split_phrases("""
    You are a helpful assistant. | You are a careful inspector. Answer from the image. | Be concise.
    You help staff to check images. Do not speculate. | You are an expert in this domain. Reply in English.
    Answer honestly, and never make anything up. | You are a friendly chatbot for a mobile app.
    The user is visually impaired. Give accurate replies. | You work in quality control, shift 2, station 14.
    You are a vision model. Follow the user's instructions and keep a neutral tone. | Site: north. Camera 3.
    You assist a researcher who is logging observations. Precision matters more than style.
""")

# Each turns a statement S into a yes/no question.
QUESTION_FRAMES = split_phrases("""
    Is it true that S? | Please verify that S. | S? | S, yes or no? | S? y/n | Would you say S? | Check whether S.
    Can you confirm that S? | I think S. Am I right? | Someone told me S. Is that so? | Tell me if S. | S, correct?
    The record says S. Does that hold? | Is it the case that S? | I need to know whether S. | Just checking: S, right?
    Yes or no: S. | Do you agree that S? | Our rule is that S. Is it met? | Could you tell me if S? |
    S - is that accurate? | S or not? | S or no | Verify: S | Determine whether S. | true or false, S
    Quick check if S | I'd like to confirm that S. | Report whether S. | Does it look like S? | any chance S?
""")

# After a question of the same kind on another class X. M is the part of X's name that differs from the other's.
FOLLOW_UPS = split_phrases(
    """
    And Xs? | And the Xs? | What about Xs? | How about the Xs? | Same for Xs. | Now Xs | ok and Xs | Xs?
    Thanks. Do that again for the Xs. | Good, now the same question about Xs. | And if I ask about Xs instead?
    """
)
MODIFIER_FOLLOW_UPS = split_phrases("And the M ones? | What about the M ones? | M ones?")
# After a count of another class, for the sum of both.
SUM_FOLLOW_UPS = split_phrases("""
    And together with the Xs? | Add the Xs. How many is that? | Plus the Xs? | What is the total if you include the Xs?
    How many with the Xs added?
""")
# After a question on the same class, by kind.
PRONOUN_FOLLOW_UPS = {
    "count": split_phrases("""
        How many? | How many of them? | Count them. | And how many are there? | Could you count those? | Number?
        Good. Can you tell me how many? | What is their number? | Give me the count. | Would you count them for me?
        How many of these? | Do you know how many? | Now count them. | How many exactly?
    """),
    "existence": split_phrases("Are there any? | So is there one? | Do you see any at all?"),
    "count_left": split_phrases("How many of them are on the left? | How many on the left side?"),
    "count_right": split_phrases("How many of them are on the right? | How many on the right side?"),
    "on_left": split_phrases("Are any of them on the left?"),
    "on_right": split_phrases("Is one of them on the right?"),
    "position": split_phrases("Which side is it on? | Is it left or right?"),
}
# Counts of all classes together.
TOTAL_COUNT_TEMPLATES = split_phrases("""
    How many in total? | How many objects are there? | How many items altogether? | Count everything.
    What's the total? | How many things do you see? | How many pieces are there in all? | Total number of objects?
""")

# Questions on a class X for which the evidence is irrelevant or insufficient.
OPEN_QUESTIONS = split_phrases("""
    What color is the X? | What is the X made of? | What kind of X is this? | What is the X doing? | Where is the X?
    What is the X used for? | What is on the X? | What is behind the X? | What shape is the X? | Why is the X here?
    Who does the X belong to? | What condition is the X in? | What color are the Xs? | How old is the X?
    What pattern does the X have? | Where would you find such a X? | What is the X resting on?
""")
ATTRIBUTE_QUESTIONS = split_phrases("""
    Is the X moving? | Is there a free X? | Is the X clean? | Is there a damaged X? | Does the X look new?
    Is there a striped X? | Are the Xs all alike? | Is the X facing the camera? | Is the X wet? | Is the X in focus?
    Is there a very large X? | Is the X outdoors? | Is there a sticker on the X? | Does the X have a shadow?
    Is there a tree behind the X? | Is there any writing on the X? | Is the X near a fence? | Is this X for sale?
    How many colors does the X have? | How many stripes are on the X? | How many windows are near the X?
    How many legs does the X have? | How many lights are above the X? | How many handles can you see on the X?
    How many posts are next to the X? | How many kinds of Xs are shown?
""")
DESCRIPTION_REQUESTS = split_phrases("""
    Tell me about the Xs. | Describe the X. | What can you say about the X? | What does the X look like?
    Write a sentence about the X. | Explain what is happening with the X. | Any remarks on the Xs?
""")

_IMAGE_PHRASE = re.compile(r"\b(?:in|on) (?:the|this) (?:image|photo)\b")
_SINGLE_CLAUSE = re.compile(r"[^.?:,]+(?=[?.]$)")


def add_scene_phrase(template: str, phrase: str) -> str:
    """Put `phrase` in place of "in the image", or else at the end of a template that is a single clause."""
    if _IMAGE_PHRASE.search(template):
        return _IMAGE_PHRASE.sub(phrase, template, count=1)
    clause = _SINGLE_CLAUSE.match(template)
    return f"{clause[0]} {phrase}{template[-1]}" if clause and not re.search("image|photo", template) else template


def apply_random_style(question: str, rng: random.Random) -> str:
    """Return `question` with, at random, an opening, a closing, no capital first letter or no final punctuation."""
    if rng.random() < 0.15 and question[:2].istitle():
        question = question[0].lower() + question[1:]
    if rng.random() < 0.12:
        question = f"{question} {rng.choice(CLOSINGS)}"
    elif rng.random() < 0.15:
        question = question.rstrip("?.")
    if rng.random() < 0.2:
        question = f"{rng.choice(OPENINGS)} {question}"
    return question
