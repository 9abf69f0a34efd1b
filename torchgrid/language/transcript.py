"""The transcript: a file of a language model's answers, from which an evaluation can resume.

Answers cost money, so each is on the disk as soon as it arrives. The file has one JSON object on
each line, and lines are only ever added. There are four kinds of line:

- A header has `format` and `version`, which apply to the lines after it.
- A status line says that the `evaluation` with some number has "started" or "finished".
- A reply has the fields of a `Question`, and the `answer`, its `action` and whether it was
  `readable`.
- An outcome has the `reward` and `done` that followed a reply's action.

An *evaluation* is one scoring of the model on a set of episodes, and its replies and outcomes carry
its number. If it has started and not finished, the next evaluation with the same *signature*
resumes it. The signature is a hash of the model's name, the evaluation's name, the number of
earlier steps that a prompt shows, and the questions of the first step.

Files of version 1 had no status lines. When one is read, its unfinished answers are put in a single
evaluation with no signature, which has the number `UNIDENTIFIED_EVALUATION`. Those answers are
*unclaimed* until a new evaluation asks the same questions, and copies them.
"""

import collections
import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from torchgrid.compiler.disk_cache import lock
from torchgrid.errors import InputError
from torchgrid.files.atomic import naming_file_in_errors
from torchgrid.migrations.transcript import UNIDENTIFIED_EVALUATION, VERSION, Line, upgrade

_HEADER = {"format": "torchgrid transcript", "version": VERSION}
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"  # which an editor may add
_STEP_FIELDS = ("task", "row", "level_id", "step")


class Question(NamedTuple):
    """A prompt, and the step that it is for. The fields' names are keys in the file."""

    task: str  # the environment's id
    row: int  # the env index in the batch
    level_id: int  # the id of the layout that the episode started from
    step: int
    prompt: str


class Reply(NamedTuple):
    """A model's answer to a question, and the action that is taken for it."""

    question: Question
    answer: str | None  # None if the call failed
    action: str
    readable: bool  # False if no action could be read, so that `action` is the default


class Transcript:
    """Records a policy's answers and rewards, each under the evaluation that it belongs to.

    Answers that arrive outside any `evaluation` block are recorded too. They are never reused,
    since nothing says whether the work that they belong to has finished.

    Args:
        path: The file, which need not exist yet.
        model: The user's name for the model and its settings, or None.
        history_length: How many earlier steps the prompts show. It is part of the signature,
            since the first prompts have no earlier steps and so do not reveal it.
    """

    def __init__(
        self, path: str | os.PathLike[str], model: str | None, history_length: int
    ) -> None:
        if not isinstance(path, str | os.PathLike) or Path(path).expanduser().is_dir():
            raise InputError(f"transcript must be the path of a file, not {path!r:.60}")
        self.path = Path(path).expanduser().absolute()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._model = model
        self._history_length = history_length
        self._file = _TranscriptFile(self.path)

        # The evaluation that is running, if any. Its number is known from its first step on.
        self._name: str | None = None
        self._number: int | None = None
        self._reusable_answers: dict[str, collections.deque[str]] = {}
        self._recorded_outcomes: set[str] = set()

    @contextlib.contextmanager
    def evaluation(self, name: str) -> Iterator[None]:
        """Record an evaluation, which is finished if the block ends without an exception."""
        if self._name is not None:  # It is nested in another, as for each of several tasks.
            yield
            return
        with self._exclusive_use():
            self._name = name
            try:
                yield
                if self._number is not None:
                    self._file.append([{"evaluation": self._number, "status": "finished"}])
            finally:
                self._clear_current_evaluation()

    def take_recorded_answers(self, questions: list[Question]) -> dict[Question, str]:
        """Return the answers to a step's questions that the resumed evaluation has recorded.

        Each recorded answer is given out once. The first call in an evaluation decides whether it
        resumes an earlier one.
        """
        if self._name is not None and self._number is None and questions:
            self._start_or_resume(questions)
        answers = {}
        for question in questions:
            recorded = self._reusable_answers.get(_question_key(question._asdict()))
            if recorded:
                answers[question] = recorded.popleft()
        return answers

    def find_unclaimed_answer(self, question: Question) -> str | None:
        """Return an answer from an unfinished evaluation that has no signature, if there is one.

        Only a file of version 1 has such an evaluation. The model that gave its answers is unknown,
        so they are used only if this transcript's `model` is None too.
        """
        unidentified = self._file.unfinished.get(UNIDENTIFIED_EVALUATION)
        if unidentified is None or self._number is None or self._model is not None:
            return None
        answers = unidentified.answers.get(_question_key(question._asdict()))
        return answers[-1] if answers else None

    def add_replies(self, replies: list[Reply]) -> None:
        """Record answers."""
        lines = [
            reply.question._asdict()
            | {"answer": reply.answer, "action": reply.action, "readable": reply.readable}
            for reply in replies
        ]
        self._add_to_evaluation(lines)

    def add_outcomes(
        self,
        questions: list[Question],
        rewards: list[float],
        done: list[bool],
        resumed_questions: Set[Question],
    ) -> None:
        """Record what followed the actions for some questions.

        Args:
            questions: The questions.
            rewards: The step's reward, by env index.
            done: Whether the step ended the episode, by env index.
            resumed_questions: The questions whose answers came from the file. The outcome of such
                a question is not written if the file already has an equal one.
        """
        lines = []
        for question in questions:
            line = question._asdict() | {
                "reward": rewards[question.row],
                "done": done[question.row],
            }
            del line["prompt"]
            if question in resumed_questions and _outcome_key(line) in self._recorded_outcomes:
                continue
            lines.append(line)
        self._add_to_evaluation(lines)

    def _add_to_evaluation(self, lines: list[Line]) -> None:
        if lines:
            self._file.append([{"evaluation": self._number} | line for line in lines])

    def _clear_current_evaluation(self) -> None:
        self._name = None
        self._number = None
        self._reusable_answers = {}
        self._recorded_outcomes = set()

    @contextlib.contextmanager
    def _exclusive_use(self) -> Iterator[None]:
        """Lock the file, so that nobody mistakes this running evaluation for one to resume."""
        try:
            acquired_lock = lock(f"transcript {self.path.resolve()}").acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(
                f"another evaluation is writing {self.path}: give each its own transcript"
            ) from None
        with acquired_lock:
            yield

    def _start_or_resume(self, first_questions: list[Question]) -> None:
        """Resume the unfinished evaluation with the same signature, or else start a new one."""
        question_keys = [_question_key(question._asdict()) for question in first_questions]
        signature = _digest([self._model, self._history_length, self._name, *question_keys])
        self._file.refresh()
        for number, unfinished in self._file.unfinished.items():
            if unfinished.signature == signature:
                self._number = number
                self._recorded_outcomes = set(unfinished.outcomes)
                for key, answers in unfinished.answers.items():
                    self._reusable_answers[key] = collections.deque(answers)
                return

        number = self._file.latest_number + 1
        description = {"name": self._name, "model": self._model, "signature": signature}
        self._file.append([{"evaluation": number, "status": "started", **description}])
        self._number = number


def read_lines(path: Path) -> list[Line]:
    """Read a transcript's replies, outcomes and status lines, as the current version has them.

    Raises:
        InputError: The file is not a transcript, or one of its lines is damaged.
    """
    lines: list[Line] = []
    _TranscriptFile(path, on_line=lines.append)
    return lines


@dataclass
class _UnfinishedEvaluation:
    """What the file has of an evaluation that has started and not finished.

    Attributes:
        signature: What a later evaluation must match to resume this one.
        answers: By `_question_key`, the answers in the order in which they came.
        outcomes: The `_outcome_key` of each outcome.
        took_unclaimed_answers: Whether it has copied or replaced any unclaimed answer. If so, the
            other unclaimed answers are forgotten when it finishes.
    """

    signature: str | None
    answers: dict[str, list[str]] = field(default_factory=dict)
    outcomes: set[str] = field(default_factory=set)
    took_unclaimed_answers: bool = False


class _TranscriptFile:
    """Appends to the file, and follows its contents by reading each new line once.

    Args:
        path: The file.
        on_line: If given, it is called with each line that is read, apart from headers.

    Attributes:
        unfinished: The evaluations that have started and not finished, by their numbers.
        latest_number: The highest number of an evaluation.
    """

    def __init__(self, path: Path, on_line: Callable[[Line], None] | None = None) -> None:
        self.path = path
        self._on_line = on_line
        self._forget_contents()
        self._read_new_lines()

    def refresh(self) -> None:
        """Read what has been added, and mend the end of the file so that lines can follow."""
        partial_line = self._read_new_lines()
        if not partial_line:
            return
        if _parse_line(partial_line.removeprefix(_BYTE_ORDER_MARK)) is None:
            os.truncate(self.path, self._bytes_read)  # A kill has cut the line short.
        else:
            self._write(b"\n")  # An editor has left out the last line break.
            self._read_new_lines()

    def append(self, lines: list[Line]) -> None:
        """Add lines, which are on the disk when this returns."""
        self.refresh()
        if self._version != VERSION:  # The file is empty, or ends in lines of an earlier version.
            lines = [_HEADER, *lines]
        self._write("".join(json.dumps(line) + "\n" for line in lines).encode())

    def _forget_contents(self) -> None:
        self.unfinished: dict[int, _UnfinishedEvaluation] = {}
        self.latest_number = 0
        self._version: int | None = None  # from the latest header
        self._lines_to_upgrade: list[Line] = []  # all since that header, if its version is earlier
        self._bytes_read = 0
        self._lines_read = 0
        self._last_line = b""

    def _write(self, data: bytes) -> None:
        with naming_file_in_errors(self.path), self.path.open("ab") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())

    def _read_new_lines(self) -> bytes:
        """Take in each new whole line, and return whatever follows the last line break."""
        if not self.path.exists():
            self._forget_contents()
            return b""
        partial_line = b""
        with self.path.open("rb") as file:
            file.seek(self._bytes_read - len(self._last_line))
            if file.read(len(self._last_line)) != self._last_line:  # It was edited or replaced.
                self._forget_contents()
                file.seek(0)
            for raw_line in file:
                content = raw_line.removeprefix(_BYTE_ORDER_MARK).strip()
                if not raw_line.endswith(b"\n"):
                    self._check_partial_line(content)
                    partial_line = raw_line
                    break
                if content:
                    self._take_line(_parse_line(content))
                self._bytes_read += len(raw_line)
                self._lines_read += 1
                self._last_line = raw_line
        self._index_earlier_version()
        return partial_line

    def _check_partial_line(self, content: bytes) -> None:
        """Refuse a file whose only line is neither a header nor the start of one."""
        if self._version is None and not json.dumps(_HEADER).encode().startswith(content):
            self._parse_header(_parse_line(content))

    def _take_line(self, line: Line | None) -> None:
        """Check the next line, which is None if it is no JSON object, and take it in."""
        if self._version is None or (line is not None and "format" in line):
            self._index_earlier_version()
            self._lines_to_upgrade = []
            self._version = self._parse_header(line)
        elif line is None or not (_is_reply(line) or _is_outcome(line) or _is_status(line)):
            raise InputError(
                f"line {self._lines_read + 1} of {self.path} is not a transcript's: "
                "mend or remove it"
            )
        elif self._version == VERSION:
            self._index_line(line)
        else:
            self._lines_to_upgrade.append(line)

    def _parse_header(self, header: Line | None) -> int:
        """Return a header's version, if this torchgrid can read it."""
        if header is None or header.get("format") != _HEADER["format"]:
            raise InputError(f"{self.path} is not a torchgrid transcript: name another file")
        if header.get("version") not in range(1, VERSION + 1):
            raise InputError(f"{self.path} comes from a newer torchgrid: upgrade to go on from it")
        return int(header["version"])

    def _index_earlier_version(self) -> None:
        """Upgrade and index the lines of an earlier version, which can be read only as a whole."""
        if self._version is not None and self._lines_to_upgrade:
            for line in upgrade(self._lines_to_upgrade, self._version):
                self._index_line(line)

    def _index_line(self, line: Line) -> None:
        """Update `unfinished` with a line of the current version."""
        if self._on_line is not None:
            self._on_line(line)
        number = line.get("evaluation")
        if not isinstance(number, int):  # It was written outside any evaluation.
            return
        if not (_is_reply(line) or _is_outcome(line)):
            self._index_status(number, line)
        elif number in self.unfinished:
            if _is_outcome(line):
                self.unfinished[number].outcomes.add(_outcome_key(line))
            else:
                self._index_reply(self.unfinished[number], line)

    def _index_status(self, number: int, line: Line) -> None:
        self.latest_number = max(self.latest_number, number)
        if line["status"] == "started":
            self.unfinished[number] = _UnfinishedEvaluation(line.get("signature"))
            return
        finished = self.unfinished.pop(number, None)
        if finished is not None and finished.took_unclaimed_answers:
            self.unfinished.pop(UNIDENTIFIED_EVALUATION, None)

    def _index_reply(self, evaluation: _UnfinishedEvaluation, line: Line) -> None:
        key = _question_key(line)
        unidentified = self.unfinished.get(UNIDENTIFIED_EVALUATION)
        if (
            unidentified is not None
            and unidentified is not evaluation
            and key in unidentified.answers
        ):
            del unidentified.answers[key]  # This line has copied or replaced that answer.
            evaluation.took_unclaimed_answers = True
        # A failed call is asked again. So is a blank answer, which may stand for a failure.
        if line["answer"] is not None and line["answer"].strip():
            evaluation.answers.setdefault(key, []).append(line["answer"])


def _parse_line(text: bytes) -> Line | None:
    """Return a line's JSON object, or None if it is not one."""
    try:
        line: Any = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return line if isinstance(line, dict) else None


def _is_reply(line: Line) -> bool:
    has_fields = all(name in line for name in (*Question._fields, "answer"))
    return has_fields and isinstance(line["answer"], str | None)


def _is_outcome(line: Line) -> bool:
    return "reward" in line


def _is_status(line: Line) -> bool:
    return "status" in line and isinstance(line.get("evaluation"), int)


def _question_key(line: Line) -> str:
    """Identify a prompt at one step of one episode, in less memory than the prompt takes."""
    return _digest([line.get(name) for name in Question._fields])


def _outcome_key(line: Line) -> str:
    """Identify an outcome of one step of one episode."""
    return _digest([line.get(name) for name in (*_STEP_FIELDS, "reward", "done")])


def _digest(values: list[Any]) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()
