"""TRL's GRPOTrainer on the learner's batch, with rollouts and rewards that take no time."""

import importlib.util
import tempfile

import torch
from transformers import TrainerCallback

from benchmarks.gpu.bench import POLICY, free_memory
from tests.tiny import save_tokenizer

# Sequences in a pass, whether layers are recomputed, and whether attention may be cuDNN's.
SETTINGS = ((1, False, False), (2, False, True), (4, True, True))


def fastest_step(bench, settings=SETTINGS):
    batch, results = bench.long_tailed(32), []
    for sequences, recompute, cudnn in settings[-1:] if bench.tiny else settings:
        torch.backends.cuda.enable_cudnn_sdp(cudnn)
        try:
            if not bench.tiny:
                # One layer meets every shape that the timed step does, so that its kernels are ready.
                step(bench, batch, sequences, recompute, num_hidden_layers=1)
            result = step(bench, batch, sequences, recompute)
        except torch.OutOfMemoryError:
            result = {"out_of_memory": True}
        results.append({"sequences": sequences, "gradient_checkpointing": recompute, "cudnn": cudnn} | result)
        free_memory()
    return {"seconds": min((each["seconds"] for each in results if "seconds" in each), default=None), "all": results}


def step(bench, batch, sequences, recompute, **changes):
    """With Liger's fused layers, where that is installed."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    sampled = {
        "prompt_ids": [each.group.prompt_ids for each in batch for _ in each.rewards],
        "completion_ids": [rollout.token_ids for each in batch for rollout in each.group.rollouts],
        "logprobs": None,
    }
    rewards, times = [reward for each in batch for reward in each.rewards], []
    liger = not bench.tiny and bool(importlib.util.find_spec("liger_kernel"))

    class Stopwatch(TrainerCallback):
        on_train_begin = on_step_end = lambda *_, **__: times.append(bench.clock())

    with tempfile.TemporaryDirectory() as folder:
        bench.model(POLICY, torch.bfloat16, **changes).save_pretrained(folder)
        save_tokenizer(folder)
        settings = GRPOConfig(
            output_dir=folder,
            model_init_kwargs={"dtype": torch.float32},
            per_device_train_batch_size=sequences,
            gradient_checkpointing=recompute,
            use_liger_kernel=liger,
            gradient_accumulation_steps=len(rewards) // 4 // sequences,
            steps_per_generation=len(rewards) // sequences,
            max_steps=4,
            max_completion_length=4096,
            beta=0.001,
            temperature=0.6,
            bf16=not bench.tiny,
            use_cpu=bench.tiny,
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            report_to=[],
        )
        data = Dataset.from_dict({"prompt": ["unused"] * len(batch)})
        extras = {"callbacks": [Stopwatch()], "rollout_func": lambda *_: dict(sampled)}
        GRPOTrainer(folder, lambda **_: list(rewards), settings, data, **extras).train()
    return {"seconds": round(times[-1] - times[0], 3), "liger": liger}
