"""MM-Vet v1: open-ended answers, which a judge model grades."""

from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

from detinfuse.benchmarks.benchmark import Benchmark, ScoredPrediction, compute_accuracy
from detinfuse.benchmarks.hub_dataset import HubDataset
from detinfuse.benchmarks.judge import Grades, read_grades, request_grades
from detinfuse.benchmarks.question import Question
from detinfuse.data.tables import Row
from detinfuse.data.tables.json_files import iter_keyed_rows, iter_lines
from detinfuse.utils import InputError
from detinfuse.utils.files import write_json

PROMPT_FILE = "judge_prompt.txt"
PAPER_JUDGES = ("gpt-4-0613", "gpt-4")


def _to_official_id(question_id: object) -> str:
    """Convert an ID of LLaVA's files, such as 7, to the benchmark's form, v1_7."""
    return f"v1_{question_id}" if str(question_id).isdecimal() else str(question_id)


class MmVet(Benchmark):
    """`Question.metadata` is the list of capabilities that the question tests."""

    name = "mm_vet"
    hub_dataset = HubDataset("lmms-lab-encoder/MMVet", "test")
    releases = {218: "v1"}
    max_new_tokens = 1024
    image_directory_names = ("images", "mm-vet/images", ".")
    _grades: Grades | None = None

    def read_questions(self, path: Path) -> Iterator[Question]:
        for official_id, row in iter_keyed_rows(self.find_main_file("mm-vet.json", "mm-vet/mm-vet.json")):
            yield self._build_question(row, official_id, row.get_text("imagename"), row.get_text_list("capability"))

    def parse_hub_row(self, row: Row) -> Question:
        official_id = row.get_text("question_id")
        return self._build_question(row, official_id, official_id, row.get_text("capability").split(","))

    def _build_question(self, row: Row, official_id: str, image: str, capabilities: list[str]) -> Question:
        text = row.get_text("question")
        id_suffix = official_id.removeprefix("v1_")
        return Question(
            id=int(id_suffix) if id_suffix.isdecimal() else official_id,
            text=text,
            prompt=text,
            image=image,
            reference=row.get_text("answer"),
            location=row.location,
            category="+".join(capabilities),
            metadata=capabilities,
        )

    def get_join_key(self, question_id: str, prompt: str) -> Hashable:
        return _to_official_id(question_id)

    def _read_judge_prompt(self) -> str:
        judge_config = self.config.judge
        if not judge_config.model:
            raise InputError(
                "testing.judge.url is set without a model. Name MM-Vet's judge with --testing.judge.model NAME"
            )
        file = None
        if judge_config.prompt:
            file = Path(judge_config.prompt)
        elif self.path:
            file = self.find_optional_file(PROMPT_FILE, f"../{PROMPT_FILE}")
        if not file:
            raise InputError(
                f"MM-Vet's judge needs {PROMPT_FILE}. Download it with `detinfuse prepare mm_vet --download`, and "
                "pass it as --testing.judge.prompt if it is not in the benchmark's directory"
            )
        return "".join(iter_lines(file))

    def check_required_files(self) -> None:
        if self.config.judge.url:
            self._read_judge_prompt()

    def prepare_scoring(self, texts: Sequence[str]) -> bool:
        judge_config = self.config.judge
        official_ids = [_to_official_id(question.id) for question in self.questions]
        if judge_config.grades:
            self._grades = read_grades(Path(judge_config.grades), official_ids)
        elif judge_config.url:
            judge_prompt = self._read_judge_prompt()
            messages = {}
            for official_id, question, text in zip(official_ids, self.questions, texts, strict=True):
                reference = question.reference.replace("<AND>", " <AND> ").replace("<OR>", " <OR> ")
                messages[official_id] = f"{judge_prompt}\n{question.text} | {reference} | {text} | "
            self._grades = request_grades(judge_config, messages)
        return self._grades is not None

    def score_answer(self, question: Question, text: str) -> float:
        assert self._grades
        return fmean(self._grades.scores[_to_official_id(question.id)])

    def compute_metrics(self, predictions: Sequence[ScoredPrediction]) -> dict[str, Any]:
        assert self._grades
        run_scores = [100 * fmean(grades) for grades in zip(*self._grades.scores.values(), strict=True)]
        capabilities = {}
        for name in sorted({name for prediction in predictions for name in prediction.question.metadata}):
            group = [prediction for prediction in predictions if name in prediction.question.metadata]
            capabilities[name] = {"score": compute_accuracy(group), "n": len(group)}
        return {
            "score": fmean(run_scores),
            "runs": run_scores,
            "std": pstdev(run_scores),
            "capabilities": capabilities,
            "unparsed_grades": self._grades.unparsed_count,
        }

    def describe_protocol(self) -> tuple[dict[str, Any], list[str]]:
        if not self._grades:
            return {"judge": None}, ["not graded: name --testing.judge.url and .model, or a file as .grades"]
        judge = self._grades.judge
        departures = [] if judge in PAPER_JUDGES else [f"graded by {judge}, and the paper by {PAPER_JUDGES[0]}"]
        return {"judge": judge}, departures

    def write_submission_file(self, texts: Sequence[str], stem: Path) -> Path:
        path = Path(f"{stem}.json")
        official_ids = [_to_official_id(question.id) for question in self.questions]
        write_json(path, dict(zip(official_ids, texts, strict=True)))
        return path
