"""Small random models of the newer architectures, with chat templates that have the structure of the real ones."""

import tokenizers
import transformers
from tiny_models import (
    MODEL_SIZES,
    QWEN_TEMPLATE,
    SMOLVLM,
    TEXT_CONFIG,
    make_clip_vision_config,
    make_llama_tokenizer,
    make_square_image_processor,
    save_model,
    train_bpe_vocabulary,
)

from detinfuse.backends.hub import find_model

SLIDING_WINDOW = 24


def _build_chat_template(start, user, assistant, image, end):
    turn = f"{{{{ {user!r} if message.role == 'user' else {assistant!r} }}}}"
    parts = (
        f"{{% for part in message.content %}}{{{{ {image!r} if part.type == 'image' else part.text }}}}{{% endfor %}}"
    )
    prompt = f"{{{{ {assistant!r} if add_generation_prompt }}}}"
    return f"{start}{{% for message in messages %}}{turn}{parts}{{{{ {end!r} }}}}{{% endfor %}}{prompt}"


def _build_chatml_template(image, start=""):
    return _build_chat_template(start, "<|im_start|>user\n", "<|im_start|>assistant\n", image, "<|im_end|>\n")


# Only the last answer has a think block. The generation prompt leaves it open unless `enable_thinking` is false.
THINKING_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role + '\n' }}"
    "{{ '<think>\n\n</think>\n\n' if loop.last and message.role == 'assistant' }}{% for part in message.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}{% endfor %}"
    "{{ '<|im_end|>\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n<think>\n' }}"
    "{{ '\n</think>\n\n' if enable_thinking is false }}{% endif %}"
)


def _make_byte_tokenizer(*special_tokens, **named_tokens):
    byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    words, merges = train_bpe_vocabulary(byte_level, byte_level.alphabet())
    vocabulary = {word: token_id for token_id, word in enumerate(words)}
    tokenizer = transformers.Qwen2Tokenizer(
        vocabulary, merges, eos_token="<|im_end|>", extra_special_tokens=named_tokens
    )
    tokenizer.add_tokens(["<|im_start|>", *special_tokens], special_tokens=True)
    return tokenizer


def _make_text_config(tokenizer, **overrides):
    return (
        TEXT_CONFIG
        | {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
        | overrides
    )


def _write_qwen3(directory, model_class, template, text, vision):
    names = {"vision_start": "vision_start", "vision_end": "vision_end", "image": "image_pad", "video": "video_pad"}
    tokenizer = _make_byte_tokenizer(*(f"<|{name}|>" for name in names.values()), "<think>", "</think>")
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2], "partial_rotary_factor": 1.0}
    vision_defaults = {"depth": 3, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 32}
    config = model_class.config_class(
        text_config=_make_text_config(tokenizer, head_dim=16, rope_parameters=rope, **text),
        vision_config=vision_defaults | {"num_position_embeddings": 16, "initializer_range": 0.2} | vision,
        **{f"{role}_token_id": tokenizer.convert_tokens_to_ids(f"<|{name}|>") for role, name in names.items()},
    )
    parts = transformers.Qwen2VLImageProcessor(patch_size=16), tokenizer, transformers.Qwen3VLVideoProcessor()
    save_model(directory, model_class(config), transformers.Qwen3VLProcessor(*parts, chat_template=template))


def write_qwen3_vl(directory):
    deepstack = {"deepstack_visual_indexes": [0, 1]}
    _write_qwen3(
        directory, transformers.Qwen3VLForConditionalGeneration, QWEN_TEMPLATE, {"num_hidden_layers": 3}, deepstack
    )


def write_qwen3_5(directory):
    linear = {
        f"linear_{name}": size
        for name, size in {"key_head_dim": 8, "value_head_dim": 8, "num_key_heads": 2, "num_value_heads": 4}.items()
    }
    text = linear | {"layer_types": ["linear_attention", "full_attention"]}
    _write_qwen3(directory, transformers.Qwen3_5ForConditionalGeneration, THINKING_TEMPLATE, text, {})


def write_internvl(directory):
    image_tokens = {"start_image": "<img>", "end_image": "</img>", "context_image": "<IMG_CONTEXT>", "video": "<video>"}
    tokenizer = _make_byte_tokenizer(**{f"{name}_token": text for name, text in image_tokens.items()})
    config = transformers.InternVLConfig(
        vision_config=MODEL_SIZES | {"image_size": 56, "patch_size": 14, "layer_scale_init_value": 1.0},
        text_config=_make_text_config(tokenizer, model_type="qwen2"),
        image_token_id=tokenizer.context_image_token_id,
    )
    parts = (
        transformers.GotOcr2ImageProcessor(size={"height": 56, "width": 56}),
        tokenizer,
        transformers.InternVLVideoProcessor(),
    )
    processor = transformers.InternVLProcessor(
        *parts, image_seq_length=4, chat_template=_build_chatml_template("<IMG_CONTEXT>\n")
    )
    save_model(directory, transformers.InternVLForConditionalGeneration(config), processor)


def write_gemma3(directory):
    tokenizer = make_llama_tokenizer()
    image_tokens = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer.add_tokens(["<start_of_turn>", "<end_of_turn>", *image_tokens.values()], special_tokens=True)
    tokenizer._set_model_specific_special_tokens(image_tokens)
    eos_setting = {"eos_token_id": tokenizer.convert_tokens_to_ids("<end_of_turn>")}
    layers = {"head_dim": 16, "sliding_window": SLIDING_WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
    config = transformers.Gemma3Config(
        text_config=_make_text_config(tokenizer, query_pre_attn_scalar=2, **layers, **eos_setting),
        vision_config=MODEL_SIZES | {"image_size": 56, "patch_size": 7},
        mm_tokens_per_image=16,
        tie_word_embeddings=False,
        **{f"{name}_index": tokenizer.convert_tokens_to_ids(text) for name, text in image_tokens.items()},
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    for weight in (model.model.multi_modal_projector.mm_input_projection_weight, model.lm_head.weight):
        weight.data.normal_(std=0.3)
    # Gemma scales its embeddings up, and the last token alone would decide the answer.
    model.get_input_embeddings().weight.data *= 0.2
    template = _build_chat_template(
        "{{ bos_token }}", "<start_of_turn>user\n", "<start_of_turn>model\n", "<start_of_image>", "<end_of_turn>\n"
    )
    image_processor = transformers.Gemma3ImageProcessor(size={"height": 56, "width": 56})
    save_model(
        directory, model, transformers.Gemma3Processor(image_processor, tokenizer, template, image_seq_length=16)
    )


def write_small_smolvlm(directory):
    processor = transformers.AutoProcessor.from_pretrained(find_model(SMOLVLM).fetch_directory())
    config = transformers.Idefics3Config(
        vision_config=MODEL_SIZES | {"image_size": 512, "patch_size": 16, "num_hidden_layers": 1},
        text_config=_make_text_config(processor.tokenizer, model_type="llama", pad_token_id=2),
        image_token_id=processor.image_token_id,
        scale_factor=4,
    )
    save_model(directory, transformers.Idefics3ForConditionalGeneration(config), processor)


def write_smolvlm2(directory):
    tokenizer = _make_byte_tokenizer("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>")
    config = transformers.SmolVLMConfig(
        vision_config=MODEL_SIZES | {"image_size": 64, "patch_size": 16},
        text_config=_make_text_config(tokenizer, model_type="llama", pad_token_id=None),
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=None,
        scale_factor=2,
    )
    image_processor = transformers.SmolVLMImageProcessor(max_image_size={"longest_edge": 64})
    template = _build_chat_template("<|im_start|>", "User:", "Assistant:", "<image>", "<end_of_utterance>\n")
    processor = transformers.SmolVLMProcessor(
        image_processor, tokenizer, transformers.SmolVLMVideoProcessor(), 4, template
    )
    save_model(directory, transformers.SmolVLMForConditionalGeneration(config), processor)


def write_lfm2_vl(directory):
    tile_tokens = [f"<|img_row_{row}_col_{column}|>" for row in range(1, 4) for column in range(1, 4)]
    tokenizer = _make_byte_tokenizer("<image>", "<|image_start|>", "<|image_end|>", "<|img_thumbnail|>", *tile_tokens)
    config = transformers.Lfm2VlConfig(
        vision_config=MODEL_SIZES | {"model_type": "siglip2_vision_model", "vision_use_head": False},
        text_config=_make_text_config(
            tokenizer, model_type="lfm2", layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False
        ),
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        projector_hidden_size=32,
        tie_word_embeddings=False,
    )
    image_processor = transformers.Lfm2VlImageProcessor(
        min_image_tokens=4, max_image_tokens=16, tile_size=64, max_tiles=4
    )
    processor = transformers.Lfm2VlProcessor(
        image_processor, tokenizer, chat_template=_build_chatml_template("<image>")
    )
    save_model(directory, transformers.Lfm2VlForConditionalGeneration(config), processor)


def write_llava_next(directory):
    tokenizer, grids = make_llama_tokenizer(), [[56, 112], [112, 56], [112, 112]]
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    text = transformers.MistralConfig(**_make_text_config(tokenizer, sliding_window=SLIDING_WINDOW))
    config = transformers.LlavaNextConfig(
        vision_config=make_clip_vision_config(),
        text_config=text,
        image_token_index=len(tokenizer) - 1,
        image_grid_pinpoints=grids,
    )
    image_processor = make_square_image_processor(transformers.LlavaNextImageProcessor, image_grid_pinpoints=grids)
    template = _build_chat_template("", "[INST] ", " [/INST]", "<image>\n", "{eos}").replace(
        "'{eos}'", "eos_token if message.role != 'user'"
    )
    processor = transformers.LlavaNextProcessor(
        image_processor, tokenizer, 14, "default", template, num_additional_image_tokens=1
    )
    save_model(directory, transformers.LlavaNextForConditionalGeneration(config), processor)


def write_mistral3(directory):
    tokenizer = _make_byte_tokenizer("[IMG]", "[IMG_BREAK]", "[IMG_END]")
    config = transformers.Mistral3Config(
        vision_config=MODEL_SIZES | {"model_type": "pixtral", "image_size": 112, "patch_size": 14},
        text_config=_make_text_config(tokenizer, model_type="mistral", sliding_window=None),
        image_token_index=tokenizer.convert_tokens_to_ids("[IMG]"),
        tie_word_embeddings=False,
    )
    image_processor = transformers.PixtralImageProcessor(
        size={"longest_edge": 112}, patch_size={"height": 14, "width": 14}
    )
    processor = transformers.PixtralProcessor(image_processor, tokenizer, 14, 2, _build_chatml_template("[IMG]"))
    save_model(directory, transformers.Mistral3ForConditionalGeneration(config), processor)
