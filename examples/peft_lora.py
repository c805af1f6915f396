"""A LoRA on a language model, with the explicit form: `guard.attempts` marks the part that may be repeated.

python examples/peft_lora.py --memory 900MiB
"""

import argparse
from contextlib import nullcontext

import torch
from peft import LoraConfig, get_peft_model
from sample_data import endless, paragraphs
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from oomguard import oomguard
from oomguard.testing import limit_memory


def main(args):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model.config.use_cache = False
    model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
    model.to(device).train()
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-3)

    def encode(texts):
        batch = tokenizer(texts, padding=True, truncation=True, max_length=args.length, return_tensors="pt")
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        return batch

    batches = endless(DataLoader(paragraphs(args.text), args.batch_size, shuffle=True, collate_fn=encode))
    guard = oomguard()
    for step in range(args.steps):
        for attempt in guard.attempts(next(batches).to(device)):
            with attempt as micro:
                loss = model(**micro).loss
                loss.backward()
                loss = attempt.merge(loss)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}  loss {loss.item():.4f}")

    print(guard.summary())
    if args.output:
        model.save_pretrained(args.output)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
    parser.add_argument("--text", help="a text file (default: Python's language reference)")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--length", type=int, default=64, help="most tokens in a sample")
    parser.add_argument("--output", help="a folder for the adapter")
    parser.add_argument("--memory", help="rehearse a card of this size")
    args = parser.parse_args()
    with limit_memory(args.memory) if args.memory else nullcontext():
        main(args)
