"""The HTML report's cards and enlarged images, tested in a headless browser."""

import shutil
from pathlib import Path

import pytest
from PIL import Image, ImageDraw
from playwright.sync_api import expect
from scenes import write_lines

from detinfuse.runs.directory import RunDirectory
from detinfuse.tools.reporting.page import render_report
from detinfuse.tools.studies.comparison import Comparison

VIEWPORTS = [{"width": 1280, "height": 800}, {"width": 390, "height": 720}]
IMAGE_SIZES = {"square": (300, 300), "tall": (100, 400), "wide": (800, 100)}


@pytest.fixture
def write_report(cli, untrained):
    """Return a function that tests an arm for each name and list of flags, and returns the URL of their report.

    Each image has a red box in its top left corner, and a blue one in its top right corner.
    """
    rows = []
    for name, (width, height) in IMAGE_SIZES.items():
        image = Image.new("RGB", (width, height), "gray")
        ImageDraw.Draw(image).rectangle((0, 0, 15, 15), (255, 0, 0))
        ImageDraw.Draw(image).rectangle((width - 16, 0, width - 1, 15), (0, 0, 255))
        image.save(f"{name}.png")
        rows.append({"image": f"{name}.png", "question": "How many red squares are in the image?", "answer": "1"})
    table = write_lines(Path("corners.jsonl").absolute(), rows)

    def test_arms(**flags_by_arm):
        for arm, flags in flags_by_arm.items():
            cli("test", "--config", untrained, "--benchmark", f"custom={table}", "--out", f"run/tests/{arm}", *flags)
        return Path(cli("report", "run").strip()).absolute().as_uri()

    return test_arms


def assert_contains(outer, inner):
    """Compare two bounding boxes, with a tolerance of half a pixel."""
    for start, extent in (("x", "width"), ("y", "height")):
        assert inner[start] >= outer[start] - 0.5
        assert inner[start] + inner[extent] <= outer[start] + outer[extent] + 0.5


def test_images_open_by_keyboard_and_fit_the_window_with_their_labels(write_report, page):
    page.goto(write_report(rules=["--testing.answer_with", "detector"]))
    for viewport in VIEWPORTS:
        page.set_viewport_size(viewport)
        page.focus("#next")
        for name in IMAGE_SIZES:
            page.keyboard.press("Tab")
            button = page.get_by_role("button", name=f"Enlarge {name}.png")
            expect(button).to_be_focused()
            for box, label in zip(button.locator(".box").all(), button.locator(".box-label").all(), strict=True):
                box.hover()
                assert_contains(button.bounding_box(), label.bounding_box())

            page.keyboard.press("Enter")
            image_bounds = page.locator("dialog img").bounding_box()
            assert_contains({"x": 0, "y": 0} | viewport, page.locator("dialog").bounding_box())
            assert_contains(page.locator("dialog").bounding_box(), image_bounds)
            assert max(image_bounds[side] / viewport[side] for side in viewport) > 0.85
            page.get_by_role("button", name="Close").focus()
            page.keyboard.press("Tab")
            label = page.locator("dialog .box-label").first
            expect(label).to_be_visible()
            assert_contains(image_bounds, label.bounding_box())
            page.keyboard.press("Escape")
    assert page.errors == []


def test_cards_name_the_arms_by_their_detections_only_if_those_differ(write_report, page):
    def read_card():
        card = page.locator("article").first
        return dict(zip(card.locator("dt").all_inner_texts(), card.locator("dd").all_inner_texts(), strict=True))

    page.goto(write_report(model=[], rules=["--testing.answer_with", "detector"]))
    card = read_card()
    assert card["Answer"] == "1" and "red square" in card["Baseline detections"] and "With detections" not in card

    shutil.rmtree("run/tests/model")
    page.goto(write_report(model=["--detection.in_testing", "false"]))
    card = read_card()
    assert card["With detections"] == "1" and card["Without detections"] != "1" and "red square" in card["Detections"]

    comparison = Comparison({arm: [RunDirectory(f"run/tests/{arm}")] for arm in ("model", "rules")}, baseline="rules")
    Path("reversed.html").write_text(render_report(comparison, "reversed"))
    page.goto(Path("reversed.html").absolute().as_uri())
    assert read_card() == card
