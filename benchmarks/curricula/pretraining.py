"""The tiny policy: a two-layer transformer, taught on the spot to obey each constraint only half of the time."""

import random

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

from benchmarks.curricula.tasks import LONGEST_ANSWER, TASKS, WORDS

OBEDIENCE = 0.5
EXAMPLES, BATCH, STEPS = 20_000, 32, 2500


def sloppy_answer(rubric, obedience, draw):
    obeyed = [each.criterion.split() for each in rubric if draw.random() < obedience]
    said, avoided, last = ([word for verb, word in obeyed if verb == wanted] for wanted in ("say", "avoid", "end"))
    length = max(draw.randint(3, LONGEST_ANSWER), len(said + last))
    words = said + draw.choices([word for word in WORDS if word not in avoided], k=length - len(said + last))
    draw.shuffle(words)
    return " ".join(words + last)


def pretrain(folder, steps=STEPS):
    vocabulary = {
        word: index for index, word in enumerate(["<end>", "<?>", ">", "write", "say", "avoid", "end", *WORDS])
    }
    backend = Tokenizer(models.WordLevel(vocabulary, "<?>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    chat = "{{ messages[-1].content }} >"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=chat)
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 16}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 4, "max_position_embeddings": 64}
    shape |= {"initializer_range": 0.1, "tie_word_embeddings": True}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(Qwen3Config(vocab_size=32, eos_token_id=0, **shape))

    task, draw = TASKS["tiny"], random.Random("pretraining")
    prompts = [
        task.prompt("write", draw.randint(1, task.most_constraints), draw) for _ in range(min(EXAMPLES, steps * BATCH))
    ]
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps)
    for step in range(steps):
        # From sloppy answers alone, a model this small never learns what the constraints mean.
        ids, labels, obedience = [], [], 1 if step < 0.7 * steps else OBEDIENCE
        for each in draw.choices(prompts, k=BATCH):
            prompt = backend.encode(f"{each.messages[0].content} >").ids
            answer = [*backend.encode(sloppy_answer(each.rubric, obedience, draw)).ids, 0]
            ids.append(torch.tensor(prompt + answer))
            labels.append(torch.tensor([-100] * len(prompt) + answer))
        model(pad_sequence(ids, True), labels=pad_sequence(labels, True, -100)).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
