"""The models, the work and the clock. Each section starts from the same seed, so the peer gets the learner's batch."""

import gc
import random
import time

import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from streamrl.config import Config, ModelConfig, TrainConfig
from streamrl.learning.ranks import Ranks
from streamrl.learning.trainer import Trainer
from streamrl.messages import Group, Rollout, ScoredGroup
from streamrl.modeling.devices import Device, open_device
from streamrl.modeling.loading import prepare_model

COMMON = {"vocab_size": 151936, "head_dim": 128, "num_key_value_heads": 8, "max_position_embeddings": 40960}
POLICY = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "num_attention_heads": 16}
JUDGE = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32}
TINY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 8}
TINY |= {"vocab_size": 512, "head_dim": 8}
FIRST_PLAIN_TOKEN = 300


class Bench:
    def __init__(self, tiny):
        self.tiny = tiny
        # A GPU's precision does not depend on the model.
        self.device = Device(torch.device("cpu"), torch.float32) if tiny else open_device("cuda", "")
        self.draw = random.Random(0)

    def model(self, shape, dtype, **changes):
        config = Qwen3Config(
            **COMMON | shape | (TINY if self.tiny else {}) | changes, tie_word_embeddings=shape is POLICY
        )
        torch.manual_seed(0)
        with self.device.torch:
            return AutoModelForCausalLM.from_config(config, dtype=dtype)

    def trainer(self, budget=None, lora_rank=0, **changes):
        train = TrainConfig(microbatch_tokens=budget or (128 if self.tiny else None), lora_rank=lora_rank)
        # As with rollouts from a server, the start-of-step pass is never skipped.
        config = Config(policy=ModelConfig(engine="vllm"), train=train)
        model = prepare_model(self.model(POLICY, torch.float32, **changes), self.device)
        return Trainer(config, Ranks(self.device), model)

    def length(self, tokens):
        return tokens // 64 + 2 if self.tiny else tokens

    def tokens(self, count):
        vocabulary = (TINY if self.tiny else COMMON)["vocab_size"]
        return self.draw.choices(range(FIRST_PLAIN_TOKEN, vocabulary), k=self.length(count))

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
            "seconds": round(self.clock() - started, 3),
            "peak_gb": 0 if self.tiny else round(torch.cuda.max_memory_allocated() / 1e9, 1),
        }


def compiled_graphs():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def free_memory():
    gc.collect()
    torch.cuda.empty_cache()
