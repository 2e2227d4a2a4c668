"""The files of the paper's datasets: their paths under `data_root`, in LLaVA's layout, and their sources."""

from typing import NamedTuple

from detinfuse.benchmarks.valse import PHENOMENA


class DatasetPart(NamedTuple):
    """One file or directory of a dataset.

    Args:
        target: Its path, relative to `data_root`.
        source: A public URL, or instructions for obtaining it manually.
        archive_member: If `source` is a zip file, the name of the file or directory in it that becomes `target`.
            "" is the entire archive.
    """

    target: str
    source: str
    archive_member: str | None = None

    @property
    def is_public(self) -> bool:
        return self.source.startswith("http")


class DatasetSpec(NamedTuple):
    """A benchmark or a training set. Paths are relative to `data_root`.

    Args:
        annotation_path: The file or directory that a recipe names.
        image_root: For a training set, the directory that its image paths are relative to. None for a benchmark.
    """

    annotation_path: str
    parts: list[DatasetPart]
    image_root: str | None = None


# OCR-VQA is published as URLs of product images, many of which are no longer valid.
OCR_VQA_IMAGE_DIRECTORY = "ocr_vqa/images"

COCO_URL = "http://images.cocodataset.org/zips"
GITHUB_URL = "https://raw.githubusercontent.com"
GQA_URL = "https://downloads.cs.stanford.edu/nlp/data/gqa"
HUB_URL = "https://huggingface.co/datasets"
MMBENCH_URL = "https://download.openmmlab.com/mmclassification/datasets/mmbench"
TEXTVQA_URL = "https://dl.fbaipublicfiles.com/textvqa"
VISUAL_GENOME_URL = "https://cs.stanford.edu/people/rak248/VG_100K_2"
VQA_TEST_URL = "https://s3.amazonaws.com/cvmlp/vqa/mscoco/vqa/v2_Questions_Test_mscoco.zip"
POPE_URL = f"{GITHUB_URL}/AoiDragon/POPE/e3e39262c85a6a83f26cf5094022a782cb0df58d/output/coco"
MM_VET_URL = "https://github.com/yuweihao/MM-Vet/releases/download/v1/mm-vet.zip"
MM_VET_SCORER_URL = f"{GITHUB_URL}/yuweihao/MM-Vet/acde843e02dae30047bb456ee4a8ab28dee7e0ae/mm-vet_evaluator.py"
VALSE_URL = f"{GITHUB_URL}/Heidelberg-NLP/VALSE/2152d90d4aecd11f7f74cf03420abcb63efff9c5/data"


def _make_file_part(directory: str, url: str, name: str) -> DatasetPart:
    return DatasetPart(f"{directory}/{name}".lstrip("/"), f"{url}/{name}")


def _make_archive_part(directory: str, url: str, name: str) -> DatasetPart:
    return DatasetPart(f"{directory}/{name}", url, name)


def _make_coco_part(directory: str, split: str) -> DatasetPart:
    return _make_archive_part(directory, f"{COCO_URL}/{split}.zip", split)


def _make_mmbench_spec(name: str) -> DatasetSpec:
    return DatasetSpec(f"eval/mmbench/{name}", [_make_file_part("eval/mmbench", MMBENCH_URL, name)])


_GQA_SPEC = DatasetSpec(
    "eval/gqa",
    [
        _make_archive_part("eval/gqa/data", f"{GQA_URL}/questions1.2.zip", "testdev_balanced_questions.json"),
        _make_archive_part("eval/gqa/data", f"{GQA_URL}/images.zip", "images"),
    ],
)

CATALOG = {
    "vqav2": DatasetSpec(
        "eval/vqav2",
        [
            _make_archive_part("eval/vqav2", VQA_TEST_URL, "v2_OpenEnded_mscoco_test-dev2015_questions.json"),
            _make_archive_part("eval/vqav2", VQA_TEST_URL, "v2_OpenEnded_mscoco_test2015_questions.json"),
            _make_coco_part("eval/vqav2", "test2015"),
        ],
    ),
    "gqa": _GQA_SPEC,
    "gqa_star": _GQA_SPEC,
    "textvqa": DatasetSpec(
        "eval/textvqa",
        [
            _make_file_part("eval/textvqa", f"{TEXTVQA_URL}/data", "TextVQA_0.5.1_val.json"),
            _make_file_part("eval/textvqa", f"{TEXTVQA_URL}/data", "TextVQA_Rosetta_OCR_v0.2_val.json"),
            _make_archive_part("eval/textvqa", f"{TEXTVQA_URL}/images/train_val_images.zip", "train_images"),
        ],
    ),
    "pope": DatasetSpec(
        "eval/pope",
        [
            *(
                _make_file_part("eval/pope/coco", POPE_URL, f"coco_pope_{split}.json")
                for split in ("adversarial", "popular", "random")
            ),
            _make_coco_part("eval/pope", "val2014"),
        ],
    ),
    "mme": DatasetSpec(
        "eval/MME",
        [
            DatasetPart(
                "eval/MME/MME_Benchmark_release_version",
                "Get it from its authors, at github.com/BradyFU/Awesome-Multimodal-Large-Language-Models",
            )
        ],
    ),
    "mmbench": _make_mmbench_spec("mmbench_dev_20230712.tsv"),
    "mmbench_cn": _make_mmbench_spec("mmbench_dev_cn_20231003.tsv"),
    "mm_vet": DatasetSpec(
        "eval/mm-vet",
        [
            DatasetPart("eval/mm-vet/mm-vet.json", MM_VET_URL, "mm-vet.json"),
            DatasetPart("eval/mm-vet/images", MM_VET_URL, "images"),
            DatasetPart("eval/mm-vet/judge_prompt.txt", MM_VET_SCORER_URL),
        ],
    ),
    "seed": DatasetSpec(
        "eval/seed_bench",
        [
            # The current release. The paper's, of 19,242 questions, is an earlier version of this file.
            _make_file_part("eval/seed_bench", f"{HUB_URL}/AILab-CVC/SEED-Bench/resolve/main", "SEED-Bench.json"),
            _make_archive_part(
                "eval/seed_bench",
                f"{HUB_URL}/AILab-CVC/SEED-Bench/resolve/main/SEED-Bench-image.zip",
                "SEED-Bench-image",
            ),
            DatasetPart(
                "eval/seed_bench/SEED-Bench-video-image",
                "Put the videos that DATASET.md at github.com/AILab-CVC/SEED-Bench lists under eval/seed_bench/videos, "
                "and run `prepare seed` again to extract their middle frames",
            ),
        ],
    ),
    "valse": DatasetSpec(
        "eval/valse",
        [
            *(_make_file_part("eval/valse", VALSE_URL, f"{name}.json") for name in PHENOMENA),
            *(_make_coco_part("eval/valse", split) for split in ("val2017", "val2014", "train2014")),
            DatasetPart("eval/valse/visual7w", "Put Visual7W's images here"),
            DatasetPart("eval/valse/swig", "Put SWiG's images here"),
            DatasetPart("eval/valse/VisualDialog_val2018", "Put VisDial's val2018 images here"),
        ],
    ),
    "mix665k": DatasetSpec(
        "llava_v1_5_mix665k.json",
        [
            _make_file_part("", f"{HUB_URL}/liuhaotian/LLaVA-Instruct-150K/resolve/main", "llava_v1_5_mix665k.json"),
            _make_coco_part("coco", "train2017"),
            _make_archive_part("gqa", f"{GQA_URL}/images.zip", "images"),
            _make_archive_part("textvqa", f"{TEXTVQA_URL}/images/train_val_images.zip", "train_images"),
            _make_archive_part("vg", f"{VISUAL_GENOME_URL}/images.zip", "VG_100K"),
            _make_archive_part("vg", f"{VISUAL_GENOME_URL}/images2.zip", "VG_100K_2"),
            DatasetPart(
                OCR_VQA_IMAGE_DIRECTORY,
                "Run OCR-VQA's download script, from ocr-vqa.github.io. Some of its URLs are no longer valid",
            ),
        ],
        image_root=".",
    ),
    "lcs558k": DatasetSpec(
        "LLaVA-Pretrain/blip_laion_cc_sbu_558k.json",
        [
            _make_file_part(
                "LLaVA-Pretrain", f"{HUB_URL}/liuhaotian/LLaVA-Pretrain/resolve/main", "blip_laion_cc_sbu_558k.json"
            ),
            DatasetPart("LLaVA-Pretrain/images", f"{HUB_URL}/liuhaotian/LLaVA-Pretrain/resolve/main/images.zip", ""),
        ],
        image_root="LLaVA-Pretrain/images",
    ),
}
