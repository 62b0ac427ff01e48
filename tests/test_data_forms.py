"""Data files, however they are saved, and rows in each form."""

import csv
import gzip
import io
import json
import subprocess
import sys

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamrl.data import file_digest, read_prompts, rows, tables
from streamrl.data.forms import to_prompt
from streamrl.data.rows import read_rows
from streamrl.errors import FatalError
from streamrl.prompts import Turn
from streamrl.rewards.rubrics import Criterion
from tests.conftest import prompt_rows, write_rows

DIALOGUE = [("system", "Be brief."), ("user", "Hi."), ("assistant", "Hello."), ("user", "Sort:\n2 1")]
MESSAGES = [{"role": role, "content": text} for role, text in DIALOGUE]
ANSWERED = [*MESSAGES, {"role": "assistant", "content": "1 2"}]
SPEAKERS = {"user": "human", "assistant": "gpt"}
RUBRIC = (Criterion("Is it sorted?", 100), Criterion("Is it plain:\n1) short\n2) direct?", 75))
TEXTS = [each.criterion for each in RUBRIC]


def write_parquet(path, content):
    path.parent.mkdir(exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(content), path)
    return str(path)


@pytest.fixture(autouse=True)
def datasets_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": MESSAGES, "data_source": "verl", "reward_model": {"style": "model"}, "rubric": None},
        {"conversation": [turn | {"toxic": False, "timestamp": None} for turn in ANSWERED], "conversation_hash": "a"},
        {"messages": [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, *ANSWERED[1:]]},
        {
            "system": "Be brief.",
            "conversations": [{"from": SPEAKERS[turn["role"]], "value": turn["content"]} for turn in ANSWERED[1:]],
        },
        {"instruction": "Sort:", "input": "2 1", "system": "Be brief.", "history": [["Hi.", "Hello."]], "output": "1"},
        {" Messages": json.dumps(ANSWERED), "id": float("nan"), "prompt": ""},
    ],
    ids=["verl and TRL", "WildChat", "OpenAI", "ShareGPT", "Alpaca", "a table's cells"],
)
def test_each_form_gives_the_same_prompt_and_id(row):
    prompt = to_prompt(row)
    assert prompt.messages == tuple(Turn(*turn) for turn in DIALOGUE)
    assert prompt == to_prompt({"prompt": MESSAGES})


def test_an_id_is_blind_to_what_editors_change():
    texts = ["Caf\xe9:\nnow", "Caf\xe9:\r\nnow", " Caf\xe9:\nnow \n", "Cafe\u0301:\nnow"]
    prompts = [to_prompt({"prompt": text}) for text in texts]
    assert [each.messages[0].content for each in prompts] == texts
    assert len({each.id for each in prompts}) == 1


def test_an_id_never_changes():
    assert to_prompt({"prompt": "Hi."}).id == "da540aa13e47d9d6"


@pytest.mark.parametrize(
    "fields",
    [
        {"requirements": f"1) {TEXTS[0]} (importance: 100/100)\n2) {TEXTS[1]} (importance: 75/100)"},
        {"requirements_general": TEXTS, "weights_general": [100, 75], "requirements": ["Other."], "weights": [1]},
        {"requirements": json.dumps(TEXTS), "weights": "[100, 75]"},
        {"rubric": json.dumps([TEXTS[0], {"criterion": TEXTS[1], "weight": "75", "check": None}])},
    ],
    ids=["WildChecklists", "the tutor authors'", "lists as JSON", "ours in a cell"],
)
def test_each_form_of_rubric(fields):
    assert to_prompt({"prompt": "x", **fields}).rubric == RUBRIC


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "x"}, "one of prompt, .* the fields are 'text'"),
        (["x"], "must be a JSON object"),
        ({"prompt": " "}, "not empty"),
        ({"prompt": 7}, "must be text"),
        ({"prompt": "\ud800"}, "surrogate"),
        ({"prompt": "x", "id": "\ud800"}, "surrogate"),
        ({"prompt": "x", "rubric": ["\ud800"]}, "surrogate"),
        ({"prompt": ANSWERED}, "user turn"),
        ({"messages": [{"role": "tool", "content": "x"}, *MESSAGES]}, "not 'tool'"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "must be text"),
        ({"prompt": "x", "id": "p0"}, "also line 1"),
        ({"prompt": "x", "requirements": "1) Good (importance: 5/100)\n2) Cut sho"}, "each end as in"),
        ({"prompt": "x", "requirements_general": ["a", "b"], "weights_general": [1]}, "2 requirements_general and 1"),
        ({"prompt": "x", "rubric": []}, "weight above 0"),
        ({"prompt": "x", "rubric": [{"criterion": "c", "weight": -1}]}, "0 or more"),
        ({"prompt": "x", "rubric": [{"criterion": "c", "weight": 1, "chek": {}}]}, "unknown field `chek`"),
        ({"prompt": "x", "rubric": [{"criterion": "c", "weight": 1, "check": {"id": "punctuation"}}]}, "no_comma"),
        ({"prompt": "x", "rubric": [{"criterion": "c", "weight": 1, "check": {"id": "keywords:existence"}}]}, "args"),
    ],
)
def test_a_bad_row_is_named_by_line(tmp_path, row, message):
    with pytest.raises(FatalError, match=f"line 2: .*{message}"):
        read_prompts(str(write_rows(tmp_path / "rows.jsonl", [*prompt_rows(1), row])))


KEYS = st.sampled_from(
    ["prompt", "messages", "instruction", "input", "instances", "history", "system", "id", "rubric", "requirements"]
) | st.sampled_from(["weights", "role", "content", "type", "text", "criterion", "weight", "check"])
VALUES = st.recursive(
    st.none() | st.floats() | st.booleans() | st.sampled_from(["user", "text", "[", "[1]", "x"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(KEYS, VALUES, max_size=3), st.sampled_from(["prompt", "instruction", "other"]))
def test_any_row_is_a_prompt_or_has_a_reason(row, field):
    try:
        assert to_prompt({field: "x"} | row).messages[-1].role == "user"
    except ValueError as error:
        assert str(error)


def saved_as(suffix, texts):
    content = [{"id": f"0{number}", "prompt": text} for number, text in enumerate(texts)]
    if suffix == ".jsonl":
        return "\n\n".join(json.dumps(row, ensure_ascii=False) for row in content)
    if suffix == ".json":
        return json.dumps(content, ensure_ascii=False, indent=1)
    delimiter = {".csv": ",", ".CSV": ";", ".tsv": "\t"}[suffix]
    writer = csv.writer(table := io.StringIO(), delimiter=delimiter, lineterminator="\n")
    writer.writerows([["ID", "Prompt"], *(row.values() for row in content), ["", ""]])
    return table.getvalue()


@given(
    texts=st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0\r")), min_size=1, max_size=3),
    suffix=st.sampled_from([".jsonl", ".json", ".csv", ".CSV", ".tsv"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    bom=st.sampled_from(["", "\ufeff"]),
    zipped=st.booleans(),
)
def test_text_survives_however_the_file_is_saved(tmp_path_factory, texts, suffix, newline, bom, zipped):
    texts = [f'{number}{text}\u2028\x85, "😀";\nNA' for number, text in enumerate(texts)]
    content = (bom + saved_as(suffix, texts).replace("\n", newline)).encode()
    path = tmp_path_factory.getbasetemp() / f"saved{suffix}{'.gz' * zipped}"
    path.write_bytes(gzip.compress(content) if zipped else content)
    prompts = read_prompts(str(path)).values()
    assert [(each.id, each.messages[0].content) for each in prompts] == [(f"0{n}", t) for n, t in enumerate(texts)]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "One, two.\n\n 007 \n", {1: "One, two.", 3: "007"}),
        ("a.csv", '\nprompt\n"a\nb"\n\nnull\n', {3: "a\nb", 6: "null"}),
        ("a.csv", 'prompt,id\n" a b ",1\nc\xa0,2', {2: "a b", 3: "c"}),
        ("a.csv", "sep=;\nid;prompt\n1;a, b", {3: "a, b"}),
        ("a.json", '[\n{"prompt":\n"a"},\n\n{"prompt": "b"}]', {2: "a", 5: "b"}),
        ("a.json", '{"prompt": "a"}\n{"prompt": "b"}\n', {1: "a", 2: "b"}),
        ("a.jsonl", '\ufeff{"prompt": "a"}\n\ufeff{"prompt": "b", "score": NaN}\n', {1: "a", 2: "b"}),
    ],
)
def test_a_row_has_the_line_that_it_starts_on(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content)
    assert {line: row["prompt"] for line, row in read_rows(str(tmp_path / name))} == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{}\n{"a": }', "line 2: not valid JSON"),
        ("a.jsonl", b"[" * 5000, "line 1: not valid JSON"),
        ("a.json", b'[{},\n{"a":\n}]', "line 3: not valid JSON"),
        ("a.json", b"[{},\n{}", "line 2: .*cut short"),
        ("a.json", b'[{},\n{"a": "caf\xe9"}]', "line 2: .*UTF-8"),
        ("a.txt", b"a\ncaf\xe9", "line 2: .*UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "line 1: .*UTF-8"),
        ("a.csv", b"prompt\nOne, two.", "line 2: the row has 2 cells and the header 1"),
        ("a.csv", b'prompt\na\n"b\nc', "line 3: .*close each quoted cell"),
        ("a.csv", b"prompt,prompt\na,b", "line 1: two columns"),
        ("a.jsonl.gz", gzip.compress(b"{}\n")[:-4], "cannot read"),
        ("a.parquet", b"text", "cannot read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_is_named_with_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(FatalError, match=message):
        list(read_rows(str(tmp_path / name)))


@pytest.mark.parametrize("suffix", [".json", ".jsonl"])
def test_a_file_may_be_far_longer_than_a_row_may(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(rows, "MAX_ROW_CHARS", 60)
    texts, path = ["x" * (number % 20) for number in range(100)], tmp_path / f"a{suffix}"
    path.write_text(saved_as(suffix, texts))
    assert [row["prompt"] for _, row in read_rows(str(path))] == texts
    path.write_text(saved_as(suffix, ["x" * 500]))
    with pytest.raises(FatalError, match="60 characters at most"):
        list(read_rows(str(path)))


def test_parquet_gives_the_same_prompts_as_jsonl(tmp_path):
    content = [
        {"id": 1, "prompt": MESSAGES, "requirements_general": TEXTS, "weights_general": [100, 75]},
        {"id": None, "prompt": [{"role": "user", "content": "\0\u2028😀"}], "requirements_general": []},
    ]
    parquet = write_parquet(tmp_path / "rows [1].parquet", content)
    assert read_prompts(parquet) == read_prompts(str(write_rows(tmp_path / "rows.jsonl", content)))
    with pytest.raises(FatalError, match="row 2: one of prompt"):
        read_prompts(write_parquet(tmp_path / "bad.parquet", [{"prompt": "x"}, {"prompt": None}]))


def test_a_data_set_folder_has_splits_and_a_digest(tmp_path):
    folder = str(tmp_path / "set")
    for split in ("train", "test"):
        write_parquet(tmp_path / f"set/{split}.parquet", [{"prompt": split}])
    assert [row["prompt"] for source in (folder, f"{folder}:test") for _, row in read_rows(source)] == ["train", "test"]
    with pytest.raises(FatalError, match="did you mean test"):
        list(read_rows(f"{folder}:tset"))
    before = file_digest(folder)
    write_parquet(tmp_path / "set/train.parquet", [{"prompt": "changed"}])
    assert len({before, file_digest(folder), file_digest(f"{folder}:test")}) == 3


def test_a_hub_set_is_read_at_the_commit_in_its_digest(monkeypatch):
    from datasets import Dataset
    from huggingface_hub import HfApi, ResolvedRevision

    commits, asked = iter("abc"), []

    def resolve(_, name, repo_type, revision):
        return ResolvedRevision(resolved=revision or next(commits), initial=revision)

    def load(name, subset, revision):
        asked.append((name, subset, revision))
        return {"only": Dataset.from_list([{"prompt": "x"}])}

    monkeypatch.setattr(HfApi, "resolve_revision", resolve)
    monkeypatch.setattr("datasets.load_dataset", load)
    tables._resolve.cache_clear()
    assert file_digest("org/name") == file_digest("org/name:@a") == "org/name:@a"
    assert list(read_rows("org/name")) == list(read_rows("org/name:en/only@v1")) == [(1, {"prompt": "x"})]
    assert asked == [("org/name", None, "a"), ("org/name", "en", "v1")]


def test_checking_jsonl_imports_nothing_slow(tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", prompt_rows(1))
    command = [sys.executable, "-X", "importtime", "-m", "streamrl", "data", "check", path]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert imported & {"msgspec", "datasets", "pyarrow", "transformers", "torch"} == {"msgspec"}


@pytest.mark.parametrize(
    ("file", "count"),
    [("arena_hard/question_v0.1.jsonl", 500), ("self_instruct_seed/seed_tasks.jsonl", 175)],
)
def test_real_prompts(shared_data, file, count):
    assert len(read_prompts(str(shared_data / file))) == count
