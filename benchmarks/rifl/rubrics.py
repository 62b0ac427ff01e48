"""Print InfoBench's shortest instructions as rows for `streamrl fit rubrics`, with its questions as rubrics."""

import argparse
import json
from pathlib import Path

MAX_CHARS = 400


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("infobench", type=Path, help="InfoBench (Qin et al. 2024), as JSONL")
    for row in map(json.loads, parser.parse_args().infobench.read_bytes().splitlines()):
        prompt, questions = f"{row['instruction']}\n{row['input']}".strip(), row["decomposed_questions"]
        if len(prompt) + sum(map(len, questions)) <= MAX_CHARS:
            rubric = [{"criterion": question, "weight": 100} for question in questions]
            print(json.dumps({"id": row["id"], "prompt": prompt, "rubric": rubric}))


if __name__ == "__main__":
    main()
