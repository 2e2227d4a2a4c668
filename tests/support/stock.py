"""The reference implementation: unmodified transformers, one conversation at a time, with each model's processor."""

import torch
import transformers

VICUNA_SYSTEM_TEXT = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)


def load_processor(model_directory):
    processor = transformers.AutoProcessor.from_pretrained(model_directory)
    if isinstance(processor, transformers.LlavaProcessor):
        sizes = {"size": {"shortest_edge": 56}, "crop_size": {"height": 56, "width": 56}}
        processor.image_processor = transformers.LlavaImageProcessorPil(do_pad=True, **sizes)
    return processor


def prepare_inputs(processor, images, turns):
    """Return the processor's outputs for a conversation. The caller prepends any detection text to `turns[0]`."""
    options = {}
    if isinstance(processor, transformers.LlavaProcessor):
        image_prefix = "<image>\n" * len(images)
        text = f"{VICUNA_SYSTEM_TEXT} USER: {image_prefix}{turns[0]} ASSISTANT:"
        for index, turn in enumerate(turns[1:]):
            text += f"USER: {turn} ASSISTANT:" if index % 2 else f" {turn}</s>"
    else:
        messages = [
            {"role": "assistant" if index % 2 else "user", "content": [{"type": "text", "text": turn}]}
            for index, turn in enumerate(turns)
        ]
        messages[0]["content"][:0] = [{"type": "image"}] * len(images)
        ends_with_question = len(turns) % 2 == 1
        text = processor.apply_chat_template(messages, add_generation_prompt=ends_with_question, enable_thinking=False)
        if not ends_with_question:
            text = text.removesuffix("\n")
        # As `apply_chat_template` does when it tokenizes, so that there is one BOS token.
        if processor.tokenizer.bos_token and text.startswith(processor.tokenizer.bos_token):
            options["add_special_tokens"] = False
        if images and "Idefics" in type(processor).__name__:
            options |= {"do_image_splitting": False, "size": {"longest_edge": 512}}
    return processor(text=text, images=images or None, return_tensors="pt", **options)


def generate_answer(network, processor, inputs, max_new_tokens):
    with torch.no_grad():
        output_ids = network.generate(**inputs, do_sample=False, max_new_tokens=max_new_tokens)
    new_ids = output_ids[0, inputs["input_ids"].shape[1] :].tolist()
    eos_token_ids = torch.tensor(network.generation_config.eos_token_id).view(-1).tolist()
    if new_ids[-1] in eos_token_ids:
        new_ids.pop()
    return processor.decode(new_ids, skip_special_tokens=True).strip()
