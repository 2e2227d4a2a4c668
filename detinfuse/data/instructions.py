"""LLaVA-1.5's answer-format instructions. The strings must equal those of its training data exactly."""

SHORT_ANSWER_INSTRUCTION = "Answer the question using a single word or phrase."
OPTION_LETTER_INSTRUCTION = "Answer with the option's letter from the given choices directly."
OPTION_LETTER_INSTRUCTION_CHINESE = "请直接回答选项字母。"

CAPTION_QUESTION = "Describe the image briefly."


def strip_instructions(prompt: str) -> str:
    """Remove every answer-format instruction from `prompt`."""
    for instruction in (SHORT_ANSWER_INSTRUCTION, OPTION_LETTER_INSTRUCTION, OPTION_LETTER_INSTRUCTION_CHINESE):
        prompt = prompt.replace(instruction, "")
    return prompt.strip()


def replace_short_instruction(prompt: str, instruction: str | None) -> str:
    """Replace `SHORT_ANSWER_INSTRUCTION` in `prompt` with a model-specific `instruction`, if that is not None."""
    return prompt.replace(SHORT_ANSWER_INSTRUCTION, instruction or SHORT_ANSWER_INSTRUCTION)


def restore_short_instruction(prompt: str, instruction: str | None) -> str:
    """Invert `replace_short_instruction`, to recover the benchmark's prompt from a recorded `prompt`."""
    return SHORT_ANSWER_INSTRUCTION.join(prompt.rsplit(instruction or SHORT_ANSWER_INSTRUCTION, 1))
