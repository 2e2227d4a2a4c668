"""The text and image parts of a message to an OpenAI-compatible endpoint."""

import re

from detinfuse.data.images import ImageInfo, to_data_url
from detinfuse.data.verified_images import load_verified_image

MAX_IMAGE_SIDE = 2048
# Up to this size, a PNG is under 5 MB, which is the limit of the strictest servers.
MAX_PNG_PIXELS = 1_200_000
# The server's tokenizer is unknown, so any tag in OCR text or a class name could be one of its special tokens.
_ANY_TAG = re.compile(r"<(?=[^\s<>]{1,40}>)|\[(?=/?[A-Z_]{3,20}\])")
# The turn and image markers of common chat templates. Other tags in a question, such as <answer>, are kept.
_CONTROL_TOKEN = re.compile(
    r"""<(?=[|\uff5c][^\s<>]{1,39}>|[^\s<>]{1,39}\|>)
    |<(?=/?(?:s|bos|eos|pad|unk|img|video|audio|(?:start|begin|end)_of_\w+|im_\w+|row_\d+_col_\d+)>)
    |<(?=(?:image|image_soft_token|fake_token_around_image|global-img|IMG_CONTEXT)>)
    |\[(?=/?(?:INST|IMG\w*|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_CALLS|TOOL_RESULTS)\])""",
    re.VERBOSE,
)
_ADD_ZERO_WIDTH_SPACE = "\\g<0>\u200b"


def escape_control_tokens(question: str) -> str:
    """Insert a zero-width space into text such as `<|im_end|>`, so that the server tokenizes it as text."""
    return _CONTROL_TOKEN.sub(_ADD_ZERO_WIDTH_SPACE, question)


def escape_tags(detection_text: str) -> str:
    """Insert a zero-width space into every `<tag>` and `[TAG]`, so that the server tokenizes it as text."""
    return _ANY_TAG.sub(_ADD_ZERO_WIDTH_SPACE, detection_text)


def prepend_detection_text(detection_text: str, question: str) -> str:
    """Put `detection_text`, with every tag in it escaped, on the line before the unchanged `question`."""
    return "\n".join(filter(None, [escape_tags(detection_text), question]))


def encode_image_url(image_info: ImageInfo) -> str:
    """Return a data URL of the image, with its EXIF orientation applied and without its metadata."""
    image = load_verified_image(image_info)
    if image_info.width * image_info.height <= MAX_PNG_PIXELS:
        return to_data_url(image, MAX_IMAGE_SIDE, "PNG", compress_level=1)
    return to_data_url(image, MAX_IMAGE_SIDE, "JPEG", quality=95, subsampling=0)
