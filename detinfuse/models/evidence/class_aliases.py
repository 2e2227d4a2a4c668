"""Other English names for common classes. An entry applies only if the detector has one of its classes."""

from detinfuse.data.class_names import VOC_TO_COCO_NAMES

# Alias to class name, where both denote the same objects.
SYNONYMS = VOC_TO_COCO_NAMES | {
    **dict.fromkeys(["human", "human being", "anyone", "anybody", "someone", "somebody"], "person"),
    **dict.fromkeys(["cellphone", "mobile phone", "smartphone"], "cell phone"),
    **dict.fromkeys(["racquet", "tennis racquet"], "tennis racket"),
    "plane": "airplane",
    "television": "tv",
    "fridge": "refrigerator",
    "doughnut": "donut",
    "automobile": "car",
    "hotdog": "hot dog",
    "remote control": "remote",
}

# Class names to the words for a subset or a superset of them. Their boxes are evidence, and never the answer.
RELATED_WORDS = {
    "person": """man woman boy girl child kid guy lady adult baby player skier surfer skateboarder snowboarder rider
        passenger pedestrian worker individual""",
    "bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe": "animal",
    "bicycle, car, motorcycle, airplane, bus, train, truck, boat": "vehicle",
    "chair, couch, bed, dining table": "furniture",
    "microwave, oven, toaster, refrigerator": "appliance",
    "bicycle, motorcycle": "bike",
    "apple, banana, orange": "fruit",
    "fork, knife, spoon": "utensil cutlery",
    "backpack, handbag, suitcase": "bag",
    "tv, laptop": "monitor computer",
    "bird": "duck goose seagull pigeon turkey chicken",
    "cat": "kitten",
    "dog": "puppy",
    "cow": "cattle bull calf",
    "sheep": "lamb",
    "cup": "mug",
    "boat": "ship",
    "airplane": "jet aircraft",
    "teddy bear": "teddy",
}

# These denote all classes together, in a question that mentions no class.
WORDS_FOR_ALL_CLASSES = frozenset("object thing item piece everything total altogether".split())
