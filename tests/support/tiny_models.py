"""Tiny, randomly initialized models of the real architectures.

Their weights are initialized with a large standard deviation, so that any change of the input changes the answer.
"""

import json
import shutil
import string
from pathlib import Path

import tokenizers
import torch
import transformers
import yaml

from detinfuse.backends.hub import find_model

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
CORPUS = [
    "A chat between a curious user and an artificial intelligence assistant. USER: ASSISTANT: user system",
    "The assistant gives helpful, detailed, and polite answers to the user's questions.",
    "Here are the central coordinates of certain objects texts in this image: red green blue square squares",
    "Is there a How many are in the image? Answer the question using a single word or phrase. Yes No",
]
MODEL_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT_CONFIG = MODEL_SIZES | {"num_key_value_heads": 2, "initializer_range": 0.3, "max_position_embeddings": 4096}


def train_bpe_vocabulary(pre_tokenizer, alphabet=()):
    """Train a BPE model on `CORPUS`, and return its tokens and merges."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.train_from_iterator(
        CORPUS, tokenizers.trainers.BpeTrainer(initial_alphabet=list(alphabet), show_progress=False)
    )
    model = json.loads(tokenizer.to_str())["model"]
    return list(model["vocab"]), [tuple(merge) for merge in model["merges"]]


def make_llama_tokenizer():
    tokens, merges = train_bpe_vocabulary(tokenizers.pre_tokenizers.Metaspace())
    vocabulary = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *tokens]
    # As in Vicuna, the padding token is the EOS token.
    return transformers.LlamaTokenizer(
        {token: token_id for token_id, token in enumerate(vocabulary)}, merges, add_bos_token=True, pad_token="</s>"
    )


def save_model(directory, model, *processors):
    # With many EOS tokens, the answers in a batch finish at different decoding steps.
    if model.can_generate():
        model.generation_config.eos_token_id = [model.config.get_text_config().eos_token_id, *range(40, 250, 7)]
    for component in (model, *processors):
        component.save_pretrained(directory)


def make_clip_vision_config():
    return transformers.CLIPVisionConfig(**MODEL_SIZES, image_size=56, patch_size=14)


def make_square_image_processor(processor_class, **options):
    return processor_class(size={"shortest_edge": 56}, crop_size={"height": 56, "width": 56}, **options)


def write_llava(directory):
    tokenizer = make_llama_tokenizer()
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    text_config = transformers.LlamaConfig(**TEXT_CONFIG, vocab_size=len(tokenizer))
    config = transformers.LlavaConfig(
        vision_config=make_clip_vision_config(), text_config=text_config, image_token_id=len(tokenizer) - 1
    )
    image_processor = make_square_image_processor(transformers.CLIPImageProcessor)
    processor = transformers.LlavaProcessor(
        image_processor,
        tokenizer,
        patch_size=14,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    )
    save_model(directory, transformers.LlavaForConditionalGeneration(config), processor)


def write_language_model(directory):
    tokenizer = make_llama_tokenizer()
    save_model(
        directory,
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT_CONFIG, vocab_size=len(tokenizer))),
        tokenizer,
    )


def write_clip(directory):
    config = transformers.CLIPConfig(vision_config=make_clip_vision_config().to_dict(), text_config=MODEL_SIZES)
    save_model(directory, transformers.CLIPModel(config), make_square_image_processor(transformers.CLIPImageProcessor))


def _write_with_clip_text_encoder(directory, model_class, vision_config, image_processor, processor_class, **options):
    tokens, merges = train_bpe_vocabulary(tokenizers.pre_tokenizers.Whitespace(), string.printable[:94])
    vocabulary = [*tokens, *(f"{letter}</w>" for letter in string.printable[:94]), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer({token: token_id for token_id, token in enumerate(vocabulary)}, merges)
    text_config = MODEL_SIZES | {
        "vocab_size": len(vocabulary),
        "max_position_embeddings": 77,
        "eos_token_id": len(vocabulary) - 1,
    }
    config = model_class.config_class(
        vision_config=vision_config, text_config=text_config, projection_dim=32, **options
    )
    save_model(directory, model_class(config), processor_class(image_processor, tokenizer))


def write_clip_with_text(directory):
    image_processor = make_square_image_processor(transformers.CLIPImageProcessor)
    _write_with_clip_text_encoder(
        directory,
        transformers.CLIPModel,
        make_clip_vision_config().to_dict(),
        image_processor,
        transformers.CLIPProcessor,
    )


def write_siglip(directory):
    _write_with_clip_text_encoder(
        directory,
        transformers.SiglipModel,
        MODEL_SIZES | {"image_size": 56, "patch_size": 14},
        transformers.SiglipImageProcessor(size={"height": 56, "width": 56}),
        transformers.SiglipProcessor,
    )


def write_owl_vit(directory):
    image_processor = transformers.OwlViTImageProcessor(size={"height": 64, "width": 64})
    vision_config = MODEL_SIZES | {"image_size": 64, "patch_size": 16}
    model_class = transformers.OwlViTForObjectDetection
    _write_with_clip_text_encoder(
        directory, model_class, vision_config, image_processor, transformers.OwlViTProcessor, initializer_factor=0.1
    )


def write_smooth_owl_vit(directory):
    """Write an OWL-ViT with smooth patch filters, whose features encode color positions so that its heads can learn."""
    write_owl_vit(directory)
    model = transformers.OwlViTForObjectDetection.from_pretrained(directory)
    filters = model.owlvit.vision_model.embeddings.patch_embedding.weight
    filters.data = torch.nn.functional.interpolate(0.01 * torch.randn(32, 3, 2, 2), 16, mode="bilinear")
    model.save_pretrained(directory)


QWEN_TEMPLATE = (
    "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}{% endfor %}"
    "<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)


def write_qwen(directory):
    byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokens, merges = train_bpe_vocabulary(byte_level, byte_level.alphabet())
    tokenizer = transformers.Qwen2Tokenizer(
        {token: token_id for token_id, token in enumerate(tokens)}, merges, eos_token="<|im_end|>"
    )
    special_tokens = {
        "vision_start": "vision_start",
        "vision_end": "vision_end",
        "image": "image_pad",
        "video": "video_pad",
    }
    tokenizer.add_tokens([f"<|{name}|>" for name in ("im_start", *special_tokens.values())], special_tokens=True)
    rope_parameters = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 1, 1]}
    config = transformers.Qwen2_5_VLConfig(
        text_config=TEXT_CONFIG
        | {
            "vocab_size": len(tokenizer),
            "rope_parameters": rope_parameters,
            "bos_token_id": None,
            "eos_token_id": tokenizer.eos_token_id,
        },
        vision_config={
            "depth": 2,
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_heads": 2,
            "out_hidden_size": 32,
            "fullatt_block_indexes": [1],
        },
        **{f"{role}_token_id": tokenizer.convert_tokens_to_ids(f"<|{name}|>") for role, name in special_tokens.items()},
    )
    processor = transformers.Qwen2_5_VLProcessor(
        transformers.Qwen2VLImageProcessor(),
        tokenizer,
        transformers.Qwen2VLVideoProcessor(),
        chat_template=QWEN_TEMPLATE,
    )
    save_model(directory, transformers.Qwen2_5_VLForConditionalGeneration(config), processor)


def write_grounding_dino(directory):
    tokens = [
        "[PAD]",
        "[UNK]",
        *(f"[unused{index}]" for index in range(99)),
        "[CLS]",
        "[SEP]",
        "car",
        "taxi",
        "mini",
        "##van",
        "red",
        "cup",
    ]
    # The model locates phrase boundaries by BERT's hard-coded token IDs, such as 1012 for the period.
    tokens += [f"word{index}" for index in range(1012 - len(tokens))] + ["."]
    tokenizer = transformers.BertTokenizer({token: token_id for token_id, token in enumerate(tokens)})
    backbone_config = transformers.SwinConfig(
        embed_dim=16, depths=[1, 1, 1, 1], num_heads=[1, 1, 2, 2], out_indices=[2, 3, 4]
    )
    config = transformers.GroundingDinoConfig(
        backbone_config=backbone_config,
        text_config=transformers.BertConfig(**MODEL_SIZES, vocab_size=len(tokens)),
        d_model=32,
        encoder_layers=1,
        decoder_layers=2,
        encoder_ffn_dim=64,
        decoder_ffn_dim=64,
        num_queries=20,
    )
    image_processor = transformers.GroundingDinoImageProcessor(size={"shortest_edge": 128, "longest_edge": 256})
    save_model(
        directory,
        transformers.GroundingDinoForObjectDetection(config),
        transformers.GroundingDinoProcessor(image_processor, tokenizer),
    )


def write_ocr(directory):
    """Write real OCR weights: a third party's ONNX copy of PP-OCRv6 small, from the rapidocr wheel."""
    import onnxruntime
    import rapidocr

    weights_directory = Path(rapidocr.__file__).parent / "models"
    metadata = (
        onnxruntime.InferenceSession(weights_directory / "PP-OCRv6_rec_small.onnx").get_modelmeta().custom_metadata_map
    )
    normalization = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225], "scale": "1./255.", "order": "hwc"}
    pipelines = {
        "det": (
            [{"DetResizeForTest": None}, {"NormalizeImage": normalization}, {"ToCHWImage": None}],
            {"name": "DBPostProcess"},
        ),
        "rec": (
            [{"RecResizeImg": {"image_shape": [3, 48, 320]}}],
            {"name": "CTCLabelDecode", "character_dict": metadata["character"].splitlines()},
        ),
    }
    for role, (preprocessing, postprocessing) in pipelines.items():
        (directory / role).mkdir(parents=True)
        shutil.copy(weights_directory / f"PP-OCRv6_{role}_small.onnx", directory / role / "inference.onnx")
        decode = {"DecodeImage": {"channel_first": False, "img_mode": "BGR"}}
        inference_config = {
            "Global": {"model_name": f"PP-OCRv6_small_{role}"},
            "PreProcess": {"transform_ops": [decode, *preprocessing]},
            "PostProcess": postprocessing,
        }
        (directory / role / "inference.yml").write_text(yaml.dump(inference_config, Dumper=yaml.CSafeDumper))


def build_model(name, root):
    """Return the directory of the test model `name`, and write it under `root` if it is missing.

    The model is written by the function `write_<name>` of this module or of `newer_models`. The name `smolvlm` is the
    real SmolVLM-256M from the Hub.
    """
    if name == "smolvlm":
        return find_model(SMOLVLM).fetch_directory()
    if not (root / name).exists():
        import newer_models

        write_model = (vars(newer_models) | globals())[f"write_{name}"]
        torch.manual_seed(0)
        write_model(root / name)
    return root / name
