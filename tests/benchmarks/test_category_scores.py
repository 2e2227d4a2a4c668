"""A category has the same score in scores.json, in the logged metrics and in a comparison."""

import dataclasses

import official_layouts
import pytest
from hypothesis import given
from hypothesis import strategies as st

from detinfuse.benchmarks import BenchmarkSpec
from detinfuse.benchmarks.benchmark import ScoredPrediction
from detinfuse.benchmarks.bootstrap import compute_score
from detinfuse.benchmarks.score_files import build_grades, build_score_metrics
from detinfuse.tools.studies.results import OVERALL, group_fractions

CATEGORIES = {
    "pope": ["adversarial", "random"],
    "mme": ["existence", "count"],
    "mmbench": ["ocr", "style"],
    "valse": ["existence", "plurals"],
    "gqa": ["verify", "query"],
}


@pytest.mark.parametrize("name", CATEGORIES)
def test_category_scores_use_the_benchmarks_own_metric(name, tmp_path):
    getattr(official_layouts, name)(tmp_path / name)
    benchmark = BenchmarkSpec.from_string(f"{name}={tmp_path / name}").create_benchmark()

    @given(st.lists(st.sampled_from([0.0, 1.0]), min_size=12, max_size=12))
    def check_scores(scores):
        predictions = []
        for index, score in enumerate(scores):
            pair_index = index // 2
            category = CATEGORIES[name][pair_index % 2]
            # An image of MME or MMBench belongs to one category. Those of the others occur in both.
            image = str(pair_index if name in ("mme", "mmbench") else pair_index // 2)
            template = benchmark.questions[index % 2]
            metadata = pair_index if name == "valse" else template.metadata
            question = dataclasses.replace(template, id=pair_index, image=image, category=category, metadata=metadata)
            predictions.append(ScoredPrediction(question, "", score))
        metrics = build_score_metrics("test", {name: benchmark.compute_metrics(predictions) | {"benchmark": name}})
        grades = build_grades(benchmark, predictions)
        earlier_grades = {key: value for key, value in grades.items() if key != "category_fractions"}
        for saved_grades in (grades, earlier_grades):
            images = [prediction.question.image for prediction in predictions]
            compared_scores = {
                f"test/{name}" if category == OVERALL else f"test/{name}/{category}": compute_score(
                    fractions, benchmark.sums_components
                )
                for category, fractions in group_fractions(saved_grades, images, [False] * len(images)).items()
            }
            assert compared_scores == pytest.approx(metrics)

    check_scores()
