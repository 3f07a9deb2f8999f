"""Small models with random weights. Unlike a trained model's, their output depends on every block.

They have no tokenizer, so prompts and outputs are lists of token ids.
"""

import random

import torch
import transformers

VOCABULARY = 1000
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}


def make_model(kind="llama", seed=0, **sizes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **SIZES | sizes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def save_model(folder, kind="llama", seed=0, **sizes):
    """Returns the model, whose files vLLM can load from `folder`."""
    model = make_model(kind, seed, **sizes)
    model.save_pretrained(folder)
    return model


def make_prompt(seed, length=150):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def greedy_tokens(model, prompt, count=8):
    """What transformers generates."""
    ids = torch.tensor([prompt])
    tokens = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False
    )
    return tokens[0, len(prompt) :].tolist()
