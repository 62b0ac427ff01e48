"""Supervised fine-tuning with TRL's SFTTrainer, on one device."""

import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from huggingface_hub import constants
from peft import LoraConfig
from transformers import PreTrainedTokenizerFast, PrinterCallback, TrainerCallback
from trl import SFTConfig, SFTTrainer

from streamrl.config import Config
from streamrl.errors import FatalError
from streamrl.fitting.examples import Example
from streamrl.fitting.recipe import Recipe
from streamrl.hub import model_folder
from streamrl.modeling.devices import Device
from streamrl.modeling.forward import is_packed
from streamrl.modeling.loading import load_model
from streamrl.modeling.weights import named_weights, write_model
from streamrl.tokenizer import load_tokenizer

WARMUP_SHARE = 0.05
CHECKPOINT_SECONDS = 600
GPU_PASS_TOKENS = 8192
NO_LOSS = -100
SAVED = "saved"

OnStep = Callable[[int, int, float], None]


class _OneDevice(SFTConfig):  # type: ignore[misc]
    @property
    def n_gpu(self) -> int:
        """The trainer would spread over every GPU that it sees, and multiply the batch by their number."""
        return min(int(super().n_gpu), 1)


class _Watcher(TrainerCallback):
    def __init__(self, on_step: OnStep) -> None:
        self._on_step = on_step
        self._saved_at = time.monotonic()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save = time.monotonic() - self._saved_at >= CHECKPOINT_SECONDS

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if "loss" in logs:
            self._on_step(state.global_step, state.max_steps, logs["loss"])

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # The trainer would resume from a checkpoint that a crash cut short.
        Path(args.output_dir, f"checkpoint-{state.global_step}", SAVED).touch()
        self._saved_at = time.monotonic()


def latest_checkpoint(out: Path) -> str | None:
    saved = [str(mark.parent) for mark in _work_folder(out).glob(f"checkpoint-*/{SAVED}")]
    return max(saved, key=lambda path: int(path.rpartition("-")[2]), default=None)


def _work_folder(out: Path) -> Path:
    return out.with_name(f"{out.name}.training")


def fine_tune(
    model: str,
    examples: Sequence[Example],
    recipe: Recipe,
    config: Config,
    device: Device,
    out: Path,
    on_step: OnStep,
) -> None:
    """Write the tuned model to `out`, which appears whole or not at all. The loss is on replies only."""
    work, base = _work_folder(out), model_folder(model, weights=True)
    on_gpu, rank = device.torch.type == "cuda", config.train.lora_rank
    # On a CPU, padding costs more than larger passes save.
    most = GPU_PASS_TOKENS // max(map(len, examples)) if on_gpu else 1
    per_pass = max(size for size in range(1, max(most, 1) + 1) if recipe.batch % size == 0)
    arguments = _OneDevice(
        output_dir=str(work),
        num_train_epochs=recipe.epochs,
        per_device_train_batch_size=per_pass,
        gradient_accumulation_steps=recipe.batch // per_pass,
        learning_rate=recipe.learning_rate,
        lr_scheduler_type="cosine",
        warmup_steps=WARMUP_SHARE,
        seed=config.run.seed,
        use_cpu=not on_gpu,
        bf16=device.dtype is torch.bfloat16,
        activation_checkpointing=on_gpu,
        dataset_kwargs={"skip_prepare_dataset": True},
        max_length=None,
        save_strategy="no",
        save_total_limit=2,
        logging_steps=1,
        logging_nan_inf_filter=False,
        disable_tqdm=True,
        report_to="none",
    )
    rows = [
        {"input_ids": each.prompt_ids + each.reply_ids, "labels": [NO_LOSS] * len(each.prompt_ids) + each.reply_ids}
        for each in examples
    ]
    # TRL reports each trainer that is made to the hub.
    constants.HF_HUB_DISABLE_TELEMETRY = True
    torch.manual_seed(config.run.seed)
    student = load_model(model, device, torch.float32)
    if is_packed(student):
        # The trainer pads its batches, which the token tree's attention does not take.
        student.set_attn_implementation("sdpa")
    trainer = SFTTrainer(
        student,
        arguments,
        train_dataset=Dataset.from_list(rows),
        processing_class=PreTrainedTokenizerFast.from_pretrained(base),
        callbacks=[_Watcher(on_step)],
        peft_config=LoraConfig(r=rank, lora_alpha=config.train.lora_alpha, target_modules="all-linear")
        if rank
        else None,
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train(resume_from_checkpoint=latest_checkpoint(out))

    weights = named_weights(trainer.model.merge_and_unload() if rank else trainer.model)
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        shutil.rmtree(work)
        raise FatalError("fine-tuning diverged; choose a lower --learning-rate")
    draft = work / "model"
    draft.mkdir(exist_ok=True)
    write_model(draft, weights, base)
    # A base model has none of its own, and must be prompted as it was trained.
    (draft / "chat_template.jinja").write_text(load_tokenizer(model).chat_template, encoding="utf-8")
    draft.rename(out)
    shutil.rmtree(work)
