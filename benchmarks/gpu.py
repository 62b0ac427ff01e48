"""All GPU checks and timings, on random weights in Qwen3's shapes. It downloads nothing.

`--tiny` runs the same code on a CPU. TRL's row is skipped where TRL is not installed.
"""

import argparse
import gc
import importlib.util
import json
import random
import tempfile
import time
from contextlib import suppress

import torch
from msgspec.structs import replace
from transformers import AutoModelForCausalLM, Qwen3Config, TrainerCallback

from streamrl.config import Config, TrainConfig
from streamrl.learning.ranks import Ranks
from streamrl.learning.trainer import Trainer
from streamrl.messages import Group, Rollout, ScoredGroup
from streamrl.modeling.devices import open_device
from streamrl.modeling.forward import is_packed, next_token_odds
from streamrl.modeling.fusing import fuse_layers
from streamrl.modeling.loading import prepare_model
from tests.tiny import save_tokenizer

COMMON = {"vocab_size": 151936, "head_dim": 128, "num_key_value_heads": 8, "max_position_embeddings": 40960}
POLICY = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "num_attention_heads": 16}
JUDGE = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32}
TINY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 8}
TINY |= {"vocab_size": 512, "head_dim": 8}
PEAK_FLOPS = 989e12
FIRST_PLAIN_TOKEN = 300


class Bench:
    def __init__(self, tiny):
        self.tiny, self.device = tiny, open_device("cpu" if tiny else "cuda")
        self.draw = random.Random(0)
        if tiny:
            torch.set_num_threads(1)

    def model(self, shape, dtype, **changes):
        config = Qwen3Config(
            **COMMON | shape | (TINY if self.tiny else {}) | changes, tie_word_embeddings=shape is POLICY
        )
        torch.manual_seed(0)
        with self.device.torch:
            return AutoModelForCausalLM.from_config(config, dtype=dtype)

    def trainer(self, budget=None, **changes):
        config = Config(train=TrainConfig(microbatch_tokens=budget or (128 if self.tiny else None)))
        # As with rollouts from a server, the start-of-step pass is never skipped.
        config = replace(config, policy=replace(config.policy, engine="vllm"))
        return Trainer(
            config, Ranks(self.device), prepare_model(self.model(POLICY, torch.float32, **changes), self.device)
        )

    def tokens(self, count):
        count, vocabulary = (count // 64 + 2, 512) if self.tiny else (count, COMMON["vocab_size"])
        return self.draw.choices(range(FIRST_PLAIN_TOKEN, vocabulary), k=count)

    def group(self, prompt, responses):
        rollouts = [Rollout(ids, [-12.0] * len(ids), 0, False) for ids in map(self.tokens, responses)]
        return ScoredGroup(Group(self.tokens(prompt), rollouts), [self.draw.uniform(0, 100) for _ in rollouts])

    def long_tailed(self, count):
        """Prompts average 400 tokens, and responses 1,500."""
        lognormal = self.draw.lognormvariate
        return [
            self.group(int(lognormal(5.87, 0.5)) + 1, [min(int(lognormal(7.1, 0.8)) + 1, 4096) for _ in range(8)])
            for _ in range(count)
        ]

    def clock(self):
        if not self.tiny:
            torch.cuda.synchronize()
        return time.perf_counter()

    def timed(self, work):
        if not self.tiny:
            torch.cuda.reset_peak_memory_stats()
        started = self.clock()
        work()
        return {
            "seconds": self.clock() - started,
            "peak_gb": 0 if self.tiny else torch.cuda.max_memory_allocated() / 1e9,
        }

    def parity_when_recomputing(self):
        return self.parity(budget=2 if self.tiny else 100)

    def parity(self, budget=None):
        """The whole fast path, against the stock model in fp32 on one sequence at a time."""
        trainer, stock = (
            self.trainer(budget, num_hidden_layers=4),
            self.model(POLICY, torch.float32, num_hidden_layers=4),
        )
        [scored] = self.long_tailed(1)
        [minibatch] = trainer.minibatches([scored])
        actual = torch.cat([trainer.frozen_scores(part).logprobs for part in minibatch.parts])
        trainer.accumulate_gradients(minibatch, {})
        rewards = torch.tensor(scored.rewards)
        expected, prompt = [], scored.group.prompt_ids
        for rollout, advantage in zip(scored.group.rollouts, (rewards - rewards.mean()) / rewards.std(), strict=True):
            ids = torch.tensor([prompt + rollout.token_ids], device=self.device.torch)
            logits = stock(ids, use_cache=False).logits[0, len(prompt) - 1 : -1]
            logprobs = (logits / 0.6).log_softmax(-1).gather(1, ids[0, len(prompt) :, None])[:, 0]
            weights = (logprobs.detach() + 12).exp().clamp(max=2)
            (-(weights * logprobs).sum() * advantage / minibatch.tokens).backward()
            expected.append(logprobs.detach())
        gap = (actual - torch.cat(expected)).abs().mean().item()
        ours, theirs = (torch.cat([p.grad.flatten() for p in each.parameters()]) for each in (trainer.model, stock))
        error = ((ours - theirs).norm() / theirs.norm()).item()
        limit = 1e-4 if self.tiny else 0.1
        return {"ok": is_packed(trainer.model) and max(gap, error) < limit, "logprob_gap": gap, "gradient_error": error}

    def learner(self):
        trainer, self.batch = self.trainer(), self.long_tailed(32)
        warm_up = self.timed(lambda: trainer.step(1, self.long_tailed(10)))
        graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        result = self.timed(lambda: trainer.step(2, self.batch))
        tokens = sum(len(s.group.prompt_ids) + sum(len(r.token_ids) for r in s.group.rollouts) for s in self.batch)
        flops = 4.75 * 2 * sum(each.numel() for each in trainer.model.parameters()) * tokens
        result |= {"tokens": tokens, "share_of_peak_without_attention": flops / result["seconds"] / PEAK_FLOPS}
        result |= {"new_graphs": torch._dynamo.utils.counters["stats"]["unique_graphs"] - graphs}
        largest = self.timed(lambda: trainer.step(3, [self.group(8192, [4096] * 8) for _ in range(2)]))
        return result | {
            "ok": not result["new_graphs"],
            "warm_up_seconds": warm_up["seconds"],
            "largest_groups": largest,
        }

    def judge(self):
        model = prepare_model(self.model(JUDGE, self.device.dtype), self.device)
        if not self.tiny:
            fuse_layers(model)

        def cases():
            start, criteria = self.tokens(500), [self.tokens(30) for _ in range(7)]
            return [start + response + criterion for response in map(self.tokens, [700] * 8) for criterion in criteria]

        digits, groups = list(range(15, 25)), [cases() for _ in range(32)]
        together, alone = (
            next_token_odds(model, groups[0], digits)[-1],
            next_token_odds(model, groups[0][-1:], digits)[0],
        )
        gap = max(abs(a - b) for a, b in zip(together, alone, strict=True))
        return self.timed(lambda: [next_token_odds(model, each, digits) for each in groups]) | {
            "ok": gap < 0.05,
            "gap": gap,
        }

    def trl(self):
        """The faster of two settings."""
        results = []
        for batch, recompute in ((2, False), (4, True))[self.tiny :]:
            with suppress(torch.OutOfMemoryError):
                results.append(self.trl_step(batch, recompute) | {"batch": batch, "gradient_checkpointing": recompute})
            gc.collect()
        return min(results, key=lambda result: result.get("seconds", 0), default={"skipped": "out of memory"})

    def trl_step(self, batch, recompute):
        """GRPOTrainer on the learner's batch, with rollouts and rewards that take no time."""
        if not importlib.util.find_spec("trl"):
            return {"skipped": "TRL is not installed"}
        from datasets import Dataset
        from trl import GRPOConfig, GRPOTrainer

        pairs = [
            (s.group.prompt_ids, r, reward)
            for s in self.batch
            for r, reward in zip(s.group.rollouts, s.rewards, strict=True)
        ]
        prompts, rollouts, rewards = zip(*pairs, strict=True)
        sampled = {
            "prompt_ids": list(prompts),
            "completion_ids": [each.token_ids for each in rollouts],
            "logprobs": None,
        }
        times = []

        class Stopwatch(TrainerCallback):
            on_train_begin = on_step_end = lambda *_, **__: times.append(self.clock())

        with tempfile.TemporaryDirectory() as folder:
            self.model(POLICY, torch.bfloat16).save_pretrained(folder)
            save_tokenizer(folder)
            settings = GRPOConfig(
                output_dir=folder,
                model_init_kwargs={"dtype": torch.float32},
                per_device_train_batch_size=batch,
                gradient_checkpointing=recompute,
                gradient_accumulation_steps=64 // batch,
                steps_per_generation=256 // batch,
                max_steps=4,
                max_completion_length=4096,
                beta=0.001,
                temperature=0.6,
                bf16=not self.tiny,
                use_cpu=self.tiny,
                save_strategy="no",
                logging_strategy="no",
                disable_tqdm=True,
                report_to=[],
            )
            data = Dataset.from_dict({"prompt": ["unused"] * 32})
            extras = {"callbacks": [Stopwatch()], "rollout_func": lambda *_: dict(sampled)}
            GRPOTrainer(folder, lambda **_: list(rewards), settings, data, **extras).train()
        return {"seconds": times[-1] - times[0]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    bench, failed = Bench(parser.parse_args().tiny), False
    for name in ("parity", "parity_when_recomputing", "learner", "judge", "trl"):
        result = getattr(bench, name)()
        failed |= result.get("ok") is False
        print(json.dumps({name: result}), flush=True)
        gc.collect()
        torch.cuda.empty_cache()
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
