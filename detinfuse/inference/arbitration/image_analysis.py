"""What the boxes can say about the last question of a conversation with several images."""

from detinfuse.data.instructions import strip_instructions
from detinfuse.models.evidence.image_queries import parse_image_query
from detinfuse.models.evidence.vocabulary import ClassVocabulary
from detinfuse.models.probabilities import GenerationOutput
from detinfuse.models.prompts.prompt import Prompt


def find_single_image_question(prompt: Prompt) -> tuple[str, Prompt] | None:
    """Return the question in its single-image form and that image's prompt, if it names or carries one image.

    A scope that only an earlier turn set is a guess, and gives None.
    """
    if not prompt.image_prompts:
        return None
    references = prompt.get_image_references()[-1]
    if references.scope is None or not (references.named_indices or references.attached_indices):
        return None
    return references.single_image_question, prompt.image_prompts[references.scope]


def build_single_image_prompt(prompt: Prompt) -> Prompt:
    """Return the single-image prompt for a conversation's only question if it names one image, and else `prompt`."""
    single_image = find_single_image_question(prompt)
    if not single_image or len(prompt.example.turns) > 1:
        return prompt
    question, image_prompt = single_image
    [turn] = prompt.example.turns
    example = prompt.example._replace(turns=(turn.replace(strip_instructions(turn), question, 1),))
    return image_prompt._replace(example=example.replace_images(image_prompt.example.images), evidence=prompt.evidence)


def compare_image_counts(prompt: Prompt, vocabulary: ClassVocabulary) -> GenerationOutput | None:
    """Return the boxes' answer if the question is a template on the counts in several images."""
    query = parse_image_query(prompt.get_image_references(), len(prompt.image_prompts), vocabulary)
    if not query:
        return None
    scenes = [image_prompt.get_scenes()["objects"] for image_prompt in prompt.image_prompts]
    probabilities = query.estimate_probabilities(scenes, prompt.get_scenes()["objects"])
    return GenerationOutput(query.compute_answer(scenes), probabilities)
