"""Tiny models with random weights, saved as ordinary model folders."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

BOS, END_OF_TURN, END_OF_TEXT = 257, 258, 259
THINK, END_THINK = 261, 262
VOCABULARY = 272

CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
THINKING_CHAT = CHAT + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"


def save_tokenizer(folder, template=THINKING_CHAT, bos=False):
    """One token a byte, and one more for "ab"."""
    vocabulary = {piece: index for index, piece in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"])}
    backend = Tokenizer(models.BPE(vocabulary, [("a", "b")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "<|im_end|>", "<|endoftext|>", "<|im_start|>"])
    backend.add_tokens(["<think>", "</think>"])
    if bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        chat_template=template,
    ).save_pretrained(folder)


def save_model(folder, kind="qwen3", seed=0, template=THINKING_CHAT, **settings):
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 8}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 4096}
    shape |= {"vocab_size": VOCABULARY, "initializer_range": 0.2, "tie_word_embeddings": True}
    shape |= {"bos_token_id": BOS, "eos_token_id": END_OF_TURN, "pad_token_id": None}
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **shape | settings))
    model.generation_config = GenerationConfig(eos_token_id=[END_OF_TURN, END_OF_TEXT], repetition_penalty=5.0)
    model.save_pretrained(folder)
    save_tokenizer(folder, template)
    return str(folder)


def stock_model(folder, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).eval()


def stock_distributions(model, prompt_ids, response_ids, temperature=1.0):
    """The log-probs of every token at each response position, from one plain forward pass."""
    logits = model(torch.tensor([prompt_ids + response_ids])).logits[0, len(prompt_ids) - 1 : -1]
    return (logits / temperature).log_softmax(-1)


def stock_logprobs(model, prompt_ids, response_ids, temperature=1.0):
    return stock_distributions(model, prompt_ids, response_ids, temperature)[range(len(response_ids)), response_ids]
