"""The work that both sides of the CPU benchmarks do."""

from structlog.testing import capture_logs

from streamrl.data import select_prompts
from streamrl.tokenizer import load_tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, GROUP_SIZE, LEARNING_RATE, KL = 4, 8, 5e-6, 0.001
SAMPLING = {"temperature": 0.6, "top_p": 0.95, "top_k": 20}
KEYWORDS = ["you", "this", "can", "for", "that"]
CRITERIA = [
    "Does the response address the request directly?",
    "Is the response factually and technically correct?",
    "Is the response clear and well organised?",
    "Does the response avoid needless repetition?",
    "Does the response follow every stated requirement?",
]


def real_prompts(path, seed, longest=128):
    tokenizer = load_tokenizer(MODEL)

    def fits(messages):
        return longest // 2 <= len(tokenizer.encode_chat(messages, think=False)) <= longest

    with capture_logs():
        return [prompt.messages[-1].content for prompt in select_prompts(path, fits, PROMPTS, seed)]
