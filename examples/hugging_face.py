"""Train a language model on Python's manual, with `WhitenedGradient` in Hugging Face's Trainer.

python examples/hugging_face.py scratch|full|lora [steps]

"scratch" trains a tiny Llama on bytes. "full" and "lora" download distilgpt2 and fine-tune it.
"""

import sys
import tempfile
from pydoc_data.topics import topics

import peft
import torch
import transformers

from dualflat.torch import WhitenedGradient

NAME = "distilbert/distilgpt2"


def load(kind):
    """Return the model, and the tokens of the text."""
    text = " ".join(" ".join(dict.fromkeys(topics.values())).split())
    if kind == "scratch":
        sizes = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 4}
        config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes)
        return transformers.LlamaForCausalLM(config), list(text.encode())
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME)
    if kind == "lora":
        model = peft.get_peft_model(
            model, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
        )
    return model, transformers.AutoTokenizer.from_pretrained(NAME)(text, verbose=False).input_ids


def train(kind, steps):
    """Train for so many steps, and return the held-out loss before and after."""
    model, tokens = load(kind)
    rows = [{"input_ids": row, "labels": row} for row in torch.tensor(tokens).unfold(0, 32, 32)]
    optimizer = WhitenedGradient(model.parameters(), total_steps=steps)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(folder, max_steps=steps, save_strategy="no")
        data = {"train_dataset": rows[32:], "eval_dataset": rows[:32]}
        trainer = transformers.Trainer(model, arguments, optimizers=(optimizer, None), **data)
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        return before, trainer.evaluate()["eval_loss"]


if __name__ == "__main__":
    kind, steps = [*sys.argv[1:], "scratch"][0], int([*sys.argv[2:], 200][0])
    print("The held-out loss went from {:.3f} to {:.3f}.".format(*train(kind, steps)))
