"""The `demo` command, tested in a headless browser."""

import base64
import os
import re
import subprocess
from pathlib import Path

import pytest
import requests
from environment import ROOT, build_command
from PIL import Image
from playwright.sync_api import expect
from scenes import draw_scene

from detinfuse import Assistant
from detinfuse.data.detections import Detections
from detinfuse.data.drawing import draw_detections
from detinfuse.tools.demo.panels import render_answer_panel
from detinfuse.tools.demo.results import AnswerResult, Inputs, Request
from detinfuse.utils.cache import iter_file_stats

TIMEOUT_MS = 120_000
expect.set_options(timeout=TIMEOUT_MS)
# This detector blocks while the file `block` exists. An image with three colors is near its box limit.
DETECTOR_SOURCE = """
import os, time
from colour_detector import ColourDetector

class BlockingDetector(ColourDetector):
    def most_boxes(self):
        return 150

    def detect(self, images):
        while os.path.exists("block"):
            time.sleep(0.05)
        return super().detect(images)
"""
DROP_SCRIPT = """([selector, name, content]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([Uint8Array.fromBase64(content)], name));
    const event = new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true });
    document.querySelector(selector).dispatchEvent(event);
}"""
IMAGE_SELECTOR = "img[src*='file=']"
VIEWPORTS = {"desktop": {"width": 1280, "height": 800}, "phone": {"width": 390, "height": 720}}
# Thirty boxes per color exceed `detection.max_tokens`.
SETTINGS = {"detection.objects.init_args.copies": 30, "detection.max_tokens": 200, "testing.max_new_tokens": 6}


@pytest.fixture(scope="module")
def server_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("demo")


@pytest.fixture(scope="module")
def server_url(server_directory, model):
    (server_directory / "blocking_detector.py").write_text(DETECTOR_SOURCE)
    settings = SETTINGS | {
        "model.name": model("llava"),
        "detection.objects.class_path": "blocking_detector.BlockingDetector",
    }
    environment = os.environ | {
        "DETINFUSE_CACHE": str(server_directory / "store"),
        "DETECTOR_LOG": str(server_directory / "detector.log"),
    }
    with (server_directory / "errors.log").open("w") as error_log:
        flags = [f"--{name}={value}" for name, value in settings.items()]
        server = subprocess.Popen(
            build_command("demo", *flags),
            stdout=subprocess.PIPE,
            stderr=error_log,
            text=True,
            cwd=server_directory,
            env=environment,
        )
    url = server.stdout.readline().strip()
    assert requests.get(url).ok
    yield url
    server.kill()


class DemoPage:
    """The page's controls, and an in-process `Assistant` that computes the expected outputs."""

    def __init__(self, page, assistant):
        self.page = page
        self.assistant = assistant
        self.image = page.locator(IMAGE_SELECTOR)
        self.detection_text = page.get_by_label("Detection text")
        self.question = page.get_by_label("Question")
        self.threshold = page.get_by_label("number input for Threshold")
        self.ask_button = page.get_by_role("button", name="Ask")
        self.error = page.locator(".panel-content").get_by_role("alert")
        self.warnings = page.get_by_role("note")
        self.progress_bar = page.get_by_role("progressbar", name="Answering")
        self.answers = page.locator("output")

    def choose_file(self, path):
        with self.page.expect_file_chooser() as chooser:
            self.page.get_by_role("button", name="Choose an image").click()
        chooser.value.set_files(path)

    def drop_file(self, name, content):
        self.page.evaluate(DROP_SCRIPT, [IMAGE_SELECTOR, name, base64.b64encode(content).decode()])

    def upload_scene(self, scene_index, is_blocked=False):
        """Upload a scene, and wait for its boxes, or for its preview if the detector `is_blocked`."""
        path = draw_scene(Path(f"{scene_index}.png"), scene_index)
        self.choose_file(path)
        self.wait_for_image("Detecting…" if is_blocked else path.name, Image.open(path).size)
        return path

    def wait_for_image(self, label, size):
        expect(self.page.get_by_text(label, exact=True)).to_be_visible()
        expect(self.image).to_have_js_property("naturalWidth", size[0])
        expect(self.image).to_have_js_property("naturalHeight", size[1])

    def ask_at_bottom_edge(self):
        """Press Ask while it is as low in the window as scrolling allows."""
        self.ask_button.evaluate("button => button.scrollIntoView({ block: 'end' })")
        self.ask_button.click()

    def assert_answers(self, image, question):
        """Wait for the expected answers, and return their replies."""
        replies = []
        for title, with_detections in (("With detections", True), ("Without detections", False)):
            replies += self.assistant.ask(image, question, short=True, detections=with_detections)
            expect(self.page.get_by_label(title, exact=True)).to_have_text(replies[-1].answer)
        expect(self.progress_bar).to_have_count(0)
        return replies

    def assert_error(self, pattern):
        expect(self.error).to_have_text(re.compile(pattern))
        assert_in_viewport(self.error)


def assert_in_viewport(locator):
    # Fractional scroll positions can hide a part of a pixel.
    expect(locator).to_be_in_viewport(ratio=0.98)


@pytest.fixture
def viewport():
    return "desktop"


@pytest.fixture
def demo(page, viewport, server_url, untrained, server_directory):
    page.set_default_timeout(TIMEOUT_MS)
    page.set_viewport_size(VIEWPORTS[viewport])
    page.goto(server_url)
    yield DemoPage(page, Assistant.from_recipe(untrained, SETTINGS))
    (server_directory / "block").unlink(missing_ok=True)
    assert "Traceback" not in (server_directory / "errors.log").read_text() and not page.locator(".toast-body").count()
    assert page.errors == [] and page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert [url for url in page.requested if not url.startswith((server_url.rstrip("/"), "data:", "blob:"))] == []


def test_the_page_shows_the_prompts_detection_text_and_processes_an_image_once(demo, server_directory):
    feature_count = len(list(iter_file_stats(server_directory / "store/store-v1/features")))
    image = demo.upload_scene(2)
    expected_text = demo.assistant.ask(image, "Why?")[0].detections
    assert "30 red squares" in expected_text and "..." in expected_text
    expect(demo.detection_text).to_have_value(expected_text)
    for question in ("How many?", "Is there a cat?"):
        demo.question.fill(question)
        expect(demo.answers).to_have_count(0)
        demo.ask_button.click()
        demo.assert_answers(image, question)
    assert (server_directory / "detector.log").read_text().count("/2.png") == 1
    assert len(list(iter_file_stats(server_directory / "store/store-v1/features"))) == feature_count + 1

    # While "0.5" is typed, the field is empty and then 0.
    demo.threshold.fill("0.95")
    expect(demo.detection_text).to_have_value("Nothing is detected.")
    demo.threshold.fill("")
    demo.threshold.press_sequentially("0.5", delay=300)
    expect(demo.detection_text).to_have_value(expected_text)
    assert demo.threshold.input_value() == "0.5"


@pytest.mark.parametrize("changed_input", ["image", "threshold"])
def test_an_answer_is_hidden_if_an_input_changes_before_it_arrives(demo, server_directory, changed_input):
    (server_directory / "block").touch()
    demo.question.fill("What is it?")
    demo.upload_scene(5 if changed_input == "image" else 9, is_blocked=True)
    demo.ask_button.click()
    expect(demo.progress_bar).to_be_visible()
    if changed_input == "image":
        image = demo.upload_scene(6, is_blocked=True)
        expected_text = demo.assistant.ask(image, "Why?")[0].detections
    else:
        demo.threshold.fill("0.95")
        expected_text = "Nothing is detected."
    expect(demo.progress_bar).to_have_count(0)
    (server_directory / "block").unlink()
    expect(demo.detection_text).to_have_value(expected_text)
    demo.page.wait_for_timeout(1500)
    assert demo.answers.count() == 0
    demo.ask_button.click()
    expect(demo.answers).to_have_count(2)


def test_another_upload_of_the_same_file_does_not_fail_a_running_detection(demo, server_directory, server_url):
    (server_directory / "block").touch()
    image = demo.upload_scene(11, is_blocked=True)
    demo.page.wait_for_timeout(1000)
    assert requests.post(f"{server_url}gradio_api/upload", files={"files": (image.name, image.read_bytes())}).ok
    (server_directory / "block").unlink()
    demo.wait_for_image(image.name, Image.open(image).size)
    assert "red squares" in demo.detection_text.input_value()


@pytest.mark.slow
@pytest.mark.parametrize("viewport", VIEWPORTS)
def test_each_unusable_input_gets_a_message_that_goes_with_its_cause(demo):
    demo.ask_at_bottom_edge()
    demo.assert_error("^Upload an image first$")
    image = demo.upload_scene(1)
    expect(demo.error).to_have_count(0)
    demo.ask_at_bottom_edge()
    demo.assert_error("^Type a question first$")
    demo.question.fill("What is it?")
    expect(demo.error).to_have_count(0)

    Image.effect_noise((200, 200), 50).save("complete.jpg")
    for name, content, pattern in [
        ("fake.jpg", b"text", r"^fake\.jpg is not an image"),
        ("manual.pdf", b"%PDF-1.7", r"^manual\.pdf is not an image"),
        ("cut.jpg", Path("complete.jpg").read_bytes()[:2000], r"^cut\.jpg: the image cannot be read"),
    ]:
        demo.ask_button.click()
        demo.assert_answers(image, "What is it?")
        expect(demo.error).to_have_count(0)
        demo.drop_file(name, content)
        demo.assert_error(pattern)
        expect(demo.answers).to_have_count(0)
        demo.wait_for_image(image.name, Image.open(image).size)
        assert "red squares" in demo.detection_text.input_value()
    Path("empty.png").touch()
    demo.choose_file("empty.png")
    demo.assert_error(r"^empty\.png is not an image")

    demo.choose_file(ROOT / "tests/fixtures/red.heic")
    demo.wait_for_image("red.heic", (80, 64))
    expect(demo.error).to_have_count(0)
    Image.new("RGB", (50, 30)).save("scan.tiff", save_all=True, append_images=[Image.new("RGB", (50, 30))])
    demo.choose_file("scan.tiff")
    demo.wait_for_image("scan.tiff", (50, 30))
    expect(demo.warnings).to_have_text("scan.tiff: only page or frame 1 of 2 is read.")


@pytest.mark.parametrize(("viewport", "scene_index"), [("desktop", 3), ("phone", 7)])
def test_progress_answers_and_warnings_come_into_view(demo, server_directory, scene_index):
    (server_directory / "block").touch()
    image = demo.upload_scene(scene_index, is_blocked=True)
    demo.question.fill("What is it?")
    demo.ask_at_bottom_edge()
    assert_in_viewport(demo.progress_bar)
    get_document_offset = "button => button.getBoundingClientRect().top + scrollY"
    initial_offset = demo.ask_button.evaluate(get_document_offset)
    (server_directory / "block").unlink()
    replies = demo.assert_answers(image, "What is it?")
    assert all(reply.is_truncated for reply in replies)
    expect(demo.warnings).to_contain_text(
        [
            "with detections was cut at the limit of 6 tokens",
            "without detections was cut at the limit of 6 tokens",
            "90 objects were detected, and BlockingDetector returns at most 150",
        ]
    )
    # The detection text can arrive after the answers have scrolled into view, so it must not move them.
    expect(demo.detection_text).to_have_value(re.compile("30 red squares"))
    assert demo.ask_button.evaluate(get_document_offset) == pytest.approx(initial_offset, abs=1)
    for locator in (*demo.answers.all(), *demo.warnings.all()):
        assert_in_viewport(locator)
    demo.threshold.fill("0.95")
    expect(demo.warnings).to_have_count(0)


def test_text_is_never_rendered_as_html():
    markup = "<img src=x onerror=alert(1)>"
    inputs = Inputs("a.jpg", 0.5, "Why?", is_short=True)
    request = Request(inputs, 1)
    answer = AnswerResult(markup, [markup], request=request, answers={"With detections": markup})
    html = render_answer_panel(inputs, request, None, answer)
    assert "<img" not in html and html.count("&lt;img") == 3


@pytest.mark.parametrize("classes", [(), ("ant", "bee", "cat")])
def test_a_class_keeps_its_color_when_other_classes_are_detected(classes):
    def get_edge_colors(labels):
        boxes = [[0.1 + 0.3 * index, 0.4, 0.3 + 0.3 * index, 0.9] for index in range(len(labels))]
        detections = Detections(labels, [0.9] * len(labels), boxes)
        drawing = draw_detections(Image.new("RGB", (300, 300)), [detections], classes=classes)
        return [drawing.getpixel((31 + 90 * index, 200)) for index in range(len(labels))]

    ant, bee, cat = get_edge_colors(["ant", "bee", "cat"])
    assert get_edge_colors(["cat", "bee"]) == [cat, bee] and len({ant, bee, cat, (0, 0, 0)}) == 4
