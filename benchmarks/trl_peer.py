"""TRL's side of the CPU benchmarks: one step of GRPOTrainer, and a judge with one forward for each case."""

import json
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

from benchmarks import workload
from streamrl.modeling.precision import cpu_has_bf16
from streamrl.rewards.judges import YES_OR_NO
from streamrl.templating import load_templates
from streamrl.tokenizer import load_tokenizer

FASTEST = torch.bfloat16 if cpu_has_bf16() else torch.float32


class PlainJudge:
    """Our template and scale. A batch is a group's answers on one criterion, which leaves little padding."""

    def __init__(self):
        self.model = AutoModelForCausalLM.from_pretrained(workload.MODEL, dtype=FASTEST)
        self.tokenizer, self.template = load_tokenizer(workload.MODEL), load_templates()["judge_logit"]
        self.seconds = 0

    @torch.no_grad()
    def scores(self, prompt, answers):
        started, columns = time.perf_counter(), []
        for criterion in workload.CRITERIA:
            cases = [self.template.fill(prompt=prompt, response=answer, criterion=criterion) for answer in answers]
            rows = [torch.tensor(ids) for ids in self.tokenizer.encode_chats(cases, think=False)]
            ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
            hidden = self.model.model(ids, use_cache=False).last_hidden_state[
                range(len(rows)), [len(r) - 1 for r in rows]
            ]
            odds = self.model.lm_head(hidden)[:, self.tokenizer.choice_ids(list(YES_OR_NO))].float().softmax(-1)
            columns.append(odds @ torch.tensor(list(YES_OR_NO.values())))
        self.seconds += time.perf_counter() - started
        return torch.stack(columns, dim=1)


class Stopwatch(TrainerCallback):
    def on_train_begin(self, *_, **__):
        self.started = time.perf_counter()

    def on_step_end(self, *_, **__):
        self.seconds = time.perf_counter() - self.started


def step(prompts, max_tokens, judged, continuous, pure):
    """`pure` keeps even the weights in bf16, which is faster than autocast and rounds small updates away."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    judge, sampled = PlainJudge() if judged else None, []

    def reward(prompts, completions, completion_ids, **_):
        sampled.append(sum(map(len, completion_ids)))
        answers = [completion[0]["content"].strip() for completion in completions]
        if not judge:
            return [sum(word in answer.lower() for word in workload.KEYWORDS) * 20.0 for answer in answers]
        starts = range(0, len(answers), workload.GROUP_SIZE)
        groups = [judge.scores(prompts[at][0]["content"], answers[at : at + workload.GROUP_SIZE]) for at in starts]
        return torch.cat(groups).mean(1).tolist()

    settings = GRPOConfig(
        output_dir=tempfile.mkdtemp(),
        model_init_kwargs={"dtype": FASTEST if pure else torch.float32},
        num_generations=workload.GROUP_SIZE,
        per_device_train_batch_size=workload.GROUP_SIZE,
        steps_per_generation=workload.PROMPTS,
        max_steps=workload.PROMPTS,
        max_completion_length=max_tokens,
        learning_rate=workload.LEARNING_RATE,
        beta=workload.KL,
        use_transformers_continuous_batching=continuous,
        # Its fastest on a CPU: bf16 only if native, no recomputation, no padding beyond the longest, a fused optimizer.
        bf16=FASTEST is torch.bfloat16 and not pure,
        gradient_checkpointing=False,
        pad_to_multiple_of=None,
        optim="adamw_torch_fused",
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
        **workload.SAMPLING,
    )
    data = Dataset.from_list([{"prompt": [{"role": "user", "content": prompt}]} for prompt in prompts])
    tokenizer, watch = AutoTokenizer.from_pretrained(workload.MODEL, padding_side="left"), Stopwatch()
    GRPOTrainer(workload.MODEL, reward, settings, data, processing_class=tokenizer, callbacks=[watch]).train()
    return {"seconds": watch.seconds, "tokens": sum(sampled), "judge_seconds": judge.seconds if judge else 0}


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(step(**json.loads(sys.argv[1]))))
